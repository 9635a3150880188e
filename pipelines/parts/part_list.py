"""Lists of parts wait in storage, and a task carries only the bounds of its own stretch of one.

If each task carried its parts, the job's tasks together would grow as parts times writers.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.pipelines.parts.part_file import Part, read_spans
from shardmill.pipelines.storage.base import storage_for
from shardmill.schemas.files import Checksum

_LINES_AT_ONCE = 1024


class PartList(NamedTuple):
    """Lines of JSON, padded to one width, so that any stretch is one read."""

    location: str
    line_bytes: int
    start: int
    stop: int

    @classmethod
    def store(cls, location: str, parts: Sequence[Part]) -> "PartList":
        # The lines are made twice, since a list of them would be the launcher's largest.
        width = max((len(json.dumps(part)) for part in parts), default=0)
        data = bytearray()
        for part in parts:
            data += f"{json.dumps(part):{width}}\n".encode()
        storage_for(location).write(location, [memoryview(data)])
        return cls(location, width + 1, 0, len(parts))

    @property
    def length(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> "PartList":
        return self._replace(start=self.start + start, stop=min(self.stop, self.start + stop))

    def read(self) -> list[Part]:
        data, step = self._data(), self.line_bytes * _LINES_AT_ONCE
        blocks = (bytes(data[at : at + step][:-1]).replace(b"\n", b",") for at in range(0, len(data), step))
        return [Part(*values) for block in blocks for values in json.loads(b"[%b]" % block)]

    def checksum(self) -> str:
        return str(Checksum(self._data()))

    def _data(self) -> memoryview:
        span = (self.location, self.start * self.line_bytes, self.stop * self.line_bytes)
        return read_spans([span])[0] if self.length else memoryview(b"")
