"""The columns that expressions get from a record's path: `_corpus`, `_file`, and folders like `lang=en`."""

from typing import NamedTuple
from urllib.parse import unquote

from shardmill.schemas.records import CORPUS_COLUMN, FILE_COLUMN, Fields, FolderValue

# Spark and pyarrow write this for a null.
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


class Argument(NamedTuple):
    """The DATASET that gave a file."""

    corpus: str = ""
    folder: str = ""
    """The full path of the folder at which the file's name starts."""
    inner: str = ""
    """The start of the file's name that the argument itself spells: an archive, or a folder on the Hub."""

    def columns(self, file: str, member: str | None) -> Fields:
        """By their names in lower case. `member` is the path of a file in the archive `file`, with that."""
        path = member or file
        pairs = (name.partition("=") for name in f"{self.folder}/{path}".split("/")[:-1])
        columns: Fields = {
            unquote(key).casefold(): None if value == _NULL_FOLDER else FolderValue(unquote(value))
            for key, is_pair, value in pairs
            if is_pair
        }
        return columns | {CORPUS_COLUMN: self.corpus, FILE_COLUMN: path.removeprefix(f"{self.inner}/")}
