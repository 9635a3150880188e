"""Which reader a file gets."""

import codecs
import collections
import csv
import io
import re
import tarfile

from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.delimited import SEPARATORS, Csv, Tsv
from shardmill.pipelines.sources.formats.flat_ids import FlatIds
from shardmill.pipelines.sources.formats.json_files import Json, JsonLines
from shardmill.pipelines.sources.formats.lines import TextLines, WholeText
from shardmill.pipelines.sources.formats.megatron import Megatron
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.streams import (
    BUFFER_BYTES,
    DECOMPRESSORS,
    SHORT_TAR_SUFFIXES,
    CorruptArchiveError,
    open_content,
    starts_tar,
    suffix_of,
)
from shardmill.schemas.errors import ConfigError, SourceError

Reader = type[FilePiece]

FORMATS: dict[str, Reader] = {
    "jsonl": JsonLines,
    "json": Json,
    "parquet": Parquet,
    "arrow": Arrow,
    "csv": Csv,
    "tsv": Tsv,
    "text": TextLines,
}
"""By the values of --format."""
_SUFFIXES = {f".{name}": reader for name, reader in FORMATS.items()} | {
    ".ndjson": JsonLines,
    ".feather": Arrow,
    ".txt": TextLines,
}
_TOKEN_SUFFIXES: dict[str, Reader] = {".bin": FlatIds, ".npy": FlatIds, ".idx": Megatron}
"""Under --pretokenized."""
KNOWN_FORMATS = (
    f"shardmill reads {', '.join(sorted(_SUFFIXES))}, plain or as {', '.join(DECOMPRESSORS)}, "
    "and tar and zip archives of them"
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", *SHORT_TAR_SUFFIXES, *(f".tar{each}" for each in DECOMPRESSORS))
_COMPRESSIONS = tuple(DECOMPRESSORS)
_WORD_SUFFIX = re.compile(r"\.[a-z]+$", re.IGNORECASE)
_NAME_IT = f"name the format with --format {'|'.join(FORMATS)}"
_ADVICE_BYTES = 2**16
# These start as text does, but most of what they hold is not the documents' text.
_CONTAINERS = {
    "a PDF": rb"%PDF-",
    "a WARC or WET file": rb"WARC/\d",
    "RTF": rb"\{\\rtf",
    "HTML or XML": rb"(?i)<(\?xml|!doctype|html|mediawiki|doc[ >])",
}


def require_known_format(name: str | None) -> None:
    if name is not None and name not in FORMATS:
        raise ConfigError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")


def named_format(name: str) -> Reader | None:
    return _SUFFIXES.get(_format_suffix(name))


def _format_suffix(name: str) -> str:
    """The last before that of the file's compression."""
    suffix = suffix_of(name)
    return suffix_of(name[: -len(suffix)]) if suffix in DECOMPRESSORS else suffix


def format_of(name: str, reading: Reading) -> Reader | None:
    """The reader for a file that is no archive."""
    reader = named_format(name)
    if reading.pretokenized and not reader:
        reader = _TOKEN_SUFFIXES.get(_format_suffix(name))
    if reading.format and (reader is None or (reader is TextLines and reading.format_covers_txt)):
        reader = FORMATS[reading.format]
    return WholeText if reading.text_unit == "file" and reader in (None, TextLines) else reader


def reader_for(file: SourceFile, reading: Reading) -> Reader:
    if reader := format_of(file.name, reading):
        return reader
    raise SourceError(
        f"the name of {file.location} does not tell its format: {advice_for(file.measured())}.\n"
        f"By their names, {KNOWN_FORMATS}"
    )


def is_zip(name: str) -> bool:
    return suffix_of(name) == ".zip"


def is_named_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def may_be_tar(name: str) -> bool:
    """Whether the name, like `x_data.xz`, gives a compression and nothing else."""
    return name.lower().endswith(_COMPRESSIONS) and not _WORD_SUFFIX.search(name.rpartition(".")[0])


def may_be_archive(name: str) -> bool:
    return is_named_archive(name) or may_be_tar(name)


def is_archive(file: SourceFile, reading: Reading) -> bool:
    """It reads the file's start if the name leaves that open."""
    if not may_be_tar(file.name):
        return is_named_archive(file.name)
    head = head_of(file.measured())
    # Damage must not pass for an unknown format. Whichever reader gets the file reports it.
    return format_of(file.name, reading) is None if head is None else starts_tar(head)


def head_of(file: SourceFile, size: int = tarfile.BLOCKSIZE) -> bytes | None:
    """The first bytes of the file's content, or None if they cannot be decompressed."""
    try:
        with open_content(file, lambda size: None, span=(0, BUFFER_BYTES)) as stream:
            head = b""  # `read` would decompress a whole buffer.
            while len(head) < size and (more := stream.read1(size - len(head))):
                head += more
            return head
    except (EOFError, CorruptArchiveError):
        return None


def advice_for(file: SourceFile) -> str:
    """For a file of no known format. A flag for plain text is named only where it would store the text."""
    if _format_suffix(file.name) in _TOKEN_SUFFIXES:
        return "if it has token ids, pass --pretokenized and --tokenizer"
    head = head_of(file, _ADVICE_BYTES) or head_of(file)
    if not head:
        return _NAME_IT
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if starts_tar(head) or head.startswith(b"PK\3\4"):
        return "it looks like an archive; if it holds text files, give it the suffix .tar or .zip"
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        return (
            f"it looks compressed; give it the suffix for that ({', '.join(DECOMPRESSORS)}), and {_NAME_IT}"
        )
    if head.startswith(b"PAR1"):
        return "it looks like Parquet; if so, pass --format parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "it looks like Arrow; if so, pass --format arrow"
    for kind, pattern in _CONTAINERS.items():
        if re.match(pattern, start):
            return f"it looks like {kind}, which shardmill does not parse; extract its text first"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"it looks like UTF-16; if so, pass --encoding utf-16, and {_NAME_IT}"
    if b"\0" in head:
        return "it does not look like text; convert it to one of the formats that shardmill reads"
    if re.match(rb'\{\s*"|\[\s*[{["]', start):
        # `json` also reads lines, where `jsonl` would take an object that wraps the records for one of them.
        name = "jsonl" if re.match(rb"\{[^\r\n]*\}\s*[\r\n]\{", start) else "json"
        return f"it looks like JSON; if so, pass --format {name}"
    if separator := _separator_of(start.decode("utf-8", "replace")):
        name = "tsv" if separator == "\t" else "csv"
        return f"it looks like a table; if so, pass --format {name}. It needs a header that names its columns"
    return "pass --format text if each line is a document, or --text-unit file if each file is"


def _separator_of(start: str) -> str | None:
    """Of a table: one follows the first word, with no space after it, or gives most rows the same width."""
    if first := re.match(rf'(?:"[^"\n]*"|[\w.-]*)([{SEPARATORS}])\S|"?text"?[\r\n]', start, re.IGNORECASE):
        return first[1] or ","
    for separator in SEPARATORS:
        rows = [row for row in csv.reader(io.StringIO(start, newline=""), delimiter=separator) if any(row)]
        # Code is indented with tabs and ends its lines with semicolons, which leaves one filled cell.
        widths = collections.Counter(len(row) for row in rows if sum(map(bool, row)) > 1)
        if max(widths.values(), default=0) >= max(2, len(rows) * 2 / 3):
            return separator
    return None
