"""Find the text in a record, whatever its format."""

from collections.abc import Collection

from shardmill.pipelines.sources.base import EMPTY, Fate, Skip


def find_column(names: Collection[str], wanted: str) -> str | Skip:
    """`wanted` among `names`: as spelt, or else in another letter case."""
    if wanted in names:
        return wanted
    matches = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        return Skip(Fate.MALFORMED, f"the columns {matches} could all be {wanted!r}; set --text-column")
    found = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
    return Skip(Fate.MISSING_TEXT, f"there is no column {wanted!r}; the columns found are {found}")


def text_in(record: object, column: str) -> str | Skip:
    """The text of a record that has been parsed into Python's types."""
    if not isinstance(record, dict):
        kind = type(record).__name__
        return Skip(Fate.MALFORMED, f'expected an object such as {{"{column}": "..."}}, found a {kind}')
    name = find_column(record, column)
    if isinstance(name, Skip):
        return name
    return as_text(record[name], column)


def as_text(value: object, column: str) -> str | Skip:
    if isinstance(value, str):
        return value
    if value is None:
        return EMPTY
    if isinstance(value, bytes):
        return decode(value)
    return Skip(
        Fate.NOT_TEXT,
        f"{column!r} holds a value of type {type(value).__name__}, not text; set --text-column to the text",
    )


def decode(data: bytes, encoding: str = "utf-8") -> str | Skip:
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        return undecodable(error)


def undecodable(error: UnicodeError) -> Skip:
    return Skip(Fate.BAD_ENCODING, f"{error}; save the file as UTF-8")
