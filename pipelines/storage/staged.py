"""What the launcher leaves in storage for the workers, because it is too large to travel with each task."""

from collections.abc import Sequence
from typing import NamedTuple

from shardmill.pipelines.storage.base import Chunk, storage_for
from shardmill.schemas.errors import BuildError
from shardmill.schemas.files import Checksum


class StagedInput(NamedTuple):
    location: str
    size: int
    checksum: str

    @classmethod
    def of(cls, location: str, chunks: Sequence[Chunk]) -> "StagedInput":
        return cls(location, sum(memoryview(chunk).nbytes for chunk in chunks), str(Checksum(*chunks)))

    @classmethod
    def store(cls, location: str, chunks: Sequence[Chunk]) -> "StagedInput":
        storage_for(location).write(location, chunks)
        return cls.of(location, chunks)

    def read(self) -> memoryview:
        """On a disk it is mapped, so a machine's workers share one copy."""
        (data,) = storage_for(self.location).read_spans([(self.location, 0, self.size)])
        if str(Checksum(data)) != self.checksum:
            raise BuildError(f"{self.location} is not what the launcher wrote; run the command again")
        return data
