"""Random access to a dataset's rows, in NumPy."""

import dataclasses
import operator
import os
from collections import OrderedDict
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import NDArray

from shardmill.loader.store.folder import Folder, open_folder
from shardmill.loader.store.unmapped import UnmappedShard
from shardmill.schemas.io.mapping import UnmappedFile
from shardmill.schemas.shard import Shard
from shardmill.schemas.signature import takes

Location = str | os.PathLike[str]


@dataclass(kw_only=True, repr=False)
class FileOptions:
    """They have no `repr`, since a URL or `storage_options` may hold a secret."""

    verify_checksums: bool = True
    cache_dir: Location | None = None
    cache_size: int | str | None = None
    storage_options: dict[str, Any] | None = None

    def for_files(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(FileOptions)}


@dataclass(repr=False)
class ReaderOptions(FileOptions):
    data: Location | Folder
    split: str = "train"
    _: KW_ONLY
    check_sizes: bool = True


class ShardReader:
    """The rows of one split, in their stored order: the shards by number, then the tail.

    `reader[i]` is a dict of the row's columns, as read-only arrays that stay valid for good.
    `data` is a path or a URL. For a path, `check_sizes` looks at every file now, and `verify_checksums` reads
    each shard whole before its first row. The other options are for URLs.
    """

    @takes(ReaderOptions)
    def __init__(self, options: ReaderOptions, /) -> None:
        data = options.data
        self.folder = (
            open_folder(data, **options.for_files()) if isinstance(data, str | os.PathLike) else data
        )
        self.manifest = self.folder.manifest
        self.split = self.manifest.split(options.split, self.folder.location)
        self.max_seq_len = self.manifest.settings.max_seq_len
        self.folder.check(self.split.files)  # Better now than days into the epoch.
        if options.check_sizes:
            self.folder.check_sizes(self.split.files)
        self._open = OrderedDict[int, Shard | UnmappedShard]()  # The longest unused comes first.

    def __len__(self) -> int:
        return self.split.rows

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index:,}; the split has {len(self):,}")
        number, row = self.split.find_row(operator.index(index) % len(self))
        values = self.shard(number).row(row)
        for array in values.values():
            array.flags.writeable = False
        return values

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}  # Pickling a map would copy the file.

    def is_open(self, number: int) -> bool:
        return number in self._open

    def shard(self, number: int) -> Shard | UnmappedShard:
        known = self._open.pop(number, None)
        if isinstance(known, Shard) and self.folder.has_changed(self.split.files[number]):
            known = None
        shard = self._open[number] = known or self._map(number)
        return shard

    def _map(self, number: int) -> Shard | UnmappedShard:
        tail = self.split.num_shards  # It is small and everybody's, so it stays.
        while len(self._open) - (tail in self._open) + (number != tail) > self.folder.most_open:
            unused = next(each for each in self._open if each != tail)
            del self._open[unused]
            self.folder.release(self.split.files[unused])
        file = self.split.files[number]
        schema = self.manifest.shard_schema(file.path)
        data = self.folder.map(file)
        arguments = (data, f"{self.folder.location}/{file.path}", file, schema)
        shard = UnmappedShard(*arguments) if isinstance(data, UnmappedFile) else Shard(*arguments)
        self.folder.verify(file, data)  # After the shard's own checks, which say more of what is wrong.
        return shard
