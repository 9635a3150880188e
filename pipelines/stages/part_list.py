"""Lists of parts wait in storage, and a task carries only the bounds of its own stretch of one.

If each task carried its parts, the job's tasks together would grow as parts times writers.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.pipelines.stages.parts import Part, read_spans
from shardmill.pipelines.storage.base import storage_for
from shardmill.schemas.manifest import Checksum


class PartList(NamedTuple):
    """Lines of JSON, padded to one width, so that any stretch is one read."""

    location: str
    line_bytes: int
    start: int
    stop: int

    @classmethod
    def store(cls, location: str, parts: Sequence[Part]) -> "PartList":
        lines = [json.dumps(part).encode() for part in parts]
        width = max(map(len, lines), default=0)
        storage_for(location).write(location, [b"".join(line.ljust(width) + b"\n" for line in lines)])
        return cls(location, width + 1, 0, len(parts))

    @property
    def length(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> "PartList":
        return self._replace(start=self.start + start, stop=min(self.stop, self.start + stop))

    def read(self) -> list[Part]:
        data, width = self._data(), self.line_bytes
        return [Part(*json.loads(bytes(data[at : at + width]))) for at in range(0, len(data), width)]

    def checksum(self) -> str:
        return str(Checksum(self._data()))

    def _data(self) -> memoryview:
        span = (self.location, self.start * self.line_bytes, self.stop * self.line_bytes)
        return read_spans([span])[0] if self.length else memoryview(b"")
