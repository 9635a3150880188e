"""The entries with which a manifest lists a dataset's files."""

from typing import Annotated, TypeVar

import xxhash
from pydantic import AfterValidator, BaseModel, NonNegativeInt, PositiveInt


class Checksum:
    """A running checksum, spelt as the manifest spells it: the algorithm, a colon, the digest."""

    def __init__(self, *chunks: bytes | memoryview) -> None:
        self._hash = xxhash.xxh3_128()
        self.update = self._hash.update
        for chunk in chunks:
            self.update(chunk)

    def __str__(self) -> str:
        return f"xxh3_128:{self._hash.hexdigest()}"


def _inside_dataset(path: str) -> str:
    if "\\" in path or "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("a path must stay inside the dataset's folder")
    return path


InsidePath = Annotated[str, AfterValidator(_inside_dataset)]


class StoredFile(BaseModel):
    path: InsidePath
    size: NonNegativeInt
    checksum: str


class ShardFile(StoredFile):
    rows: PositiveInt


File = TypeVar("File", bound=StoredFile)


def moved(file: File, path: str) -> File:
    """As another folder sees it. Unlike a stored path, this one may lead up."""
    return file.model_copy(update={"path": path})
