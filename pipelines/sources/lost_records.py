"""Records that lack a column: a whole file of them, or over 1% of the corpus, stops the build."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.pipelines.sources.base import Piece, describe_skip
from shardmill.pipelines.sources.formats.token_ids import SHARD_COLUMN, SHARD_REMEDY
from shardmill.pipelines.sources.selection.wanted import exact_pattern, flag
from shardmill.schemas.errors import SourceError
from shardmill.schemas.records import MOST_LOST_SHARE, Record, Skip

_NAME = re.compile(r"[^\W\d][\w.-]*( \w+)?")
_CHAT_COLUMNS = {"messages", "conversations", "conversation", "instruction", "completion"}
_TEXT_COLUMNS = {"text", "content", "contents", "raw_content", "body", "code", "article", "document", "story"}


@dataclass
class LostRecords:
    count: int = 0
    first: str = ""
    """Where the first is, what it lacks, and which flag would read it."""

    def add(self, later: "LostRecords") -> None:
        self.count += later.count
        self.first = self.first or later.first

    def refuse_many(self, share: float) -> None:
        """`share` is how much of the corpus they are known to be."""
        if share > MOST_LOST_SHARE:
            raise _refusal(
                f"at least {share:.1%} of the corpus would be lost, since records lack a column, as in "
                f"{self.first}"
            )


class FileWatch:
    """Follows the records of a piece, or of a member of an archive."""

    def __init__(self, piece: Piece, member: str | None, text_columns: Sequence[str]) -> None:
        self.member, self._piece, self._text_columns = member, piece, text_columns
        self.has_columns = False
        """Whether some record had all that is needed."""
        self._first = ""

    def meet(self, skip: Skip, index: int, record: Record, lost: LostRecords) -> None:
        """For a record that gives no document."""
        if skip.columns_found is None:
            self.has_columns |= not isinstance(record.fields, Skip)
            return
        if not self._first:
            place = describe_skip(skip, self._piece, index, record)
            self._first = f"{place}.\n{remedy_for(skip, self._text_columns)}"
        lost.count, lost.first = lost.count + 1, lost.first or self._first

    def loss(self) -> SourceError | None:
        """At the end: the error, if all of it is lost."""
        if self.has_columns or not self._first:
            return None
        leaving = flag("exclude", exact_pattern(self.member or self._piece.name))
        return _refusal(
            f"a file would be lost, since its records lack a column, as in {self._first}\n"
            f"To leave the file out: {leaving}"
        )


def remedy_for(skip: Skip, text_columns: Sequence[str]) -> str:
    if skip.remedy:
        return skip.remedy
    found = skip.columns_found or ()
    lines = ["To read them as conversations: --chat"] if _CHAT_COLUMNS & set(map(str.lower, found)) else []
    if SHARD_COLUMN in found:
        return SHARD_REMEDY.capitalize()
    if "input_ids" in map(str.lower, found):
        return "To read them as token ids: --pretokenized --tokenizer NAME"
    given = " ".join(flag("text-column", name) for name in text_columns)
    # In a table without a header, what was found is the first row's text.
    names = [name for name in found if name.lower() in _TEXT_COLUMNS] or list(filter(_NAME.fullmatch, found))
    lines += [f"If the text is in {name!r}: {given} {flag('text-column', name)}" for name in names[:5]]
    return "\n".join(lines) or "Name the text's column with --text-column"


def _refusal(problem: str) -> SourceError:
    return SourceError(f"{problem}\nTo drop such records, and count them: --on-error skip")
