"""Tell a quoted cell of several lines from rows that a text's own quote has swallowed.

In a table that was written without quoting, a text that starts with `"` and a later one that ends with `"`
look just like one quoted cell. So each such cell is checked, until the file has shown that it is quoted.
"""

import csv
from collections.abc import Iterator

_CHOICE = "If the file is written without quoting, pass --no-quoting; if that is one quoted cell, --quoting"


class QuoteWatch:
    def __init__(self, separator: str, columns: int, is_sure: bool) -> None:
        """`is_sure` says that there is nothing to find out, as when the user has said how it is."""
        self._separator, self._columns, self._is_sure = separator, columns, is_sure
        self._lines: list[str] = []
        self._doubt: str | None = None

    def follow(self, lines: Iterator[str]) -> Iterator[str]:
        """`lines`, for the parser. Call `judge_row` or `explain` after each row that it makes of them."""
        for line in lines:
            if not self._is_sure:
                self._lines.append(line)
            yield line

    def judge_row(self, position: int) -> str | None:
        """Why the row that starts on this line cannot be trusted, if it cannot."""
        lines, self._lines = self._lines, []
        if not lines or '"' not in lines[0]:
            return None
        rows = [line.rstrip("\r\n").split(self._separator) for line in lines if line.strip()]
        if any(len(row) != self._columns or any(map(_has_doubled_quote, row)) for row in rows):
            self._is_sure = True  # Only with quoting does this row make sense.
        if self._is_sure or len(rows) == 1:
            return None
        joins = f'a quote (") joins this line and the next {len(lines) - 1:,} into one row'
        if self._are_alike(rows):
            return f"{joins}, though each looks like a row of its own. {_CHOICE}"
        self._doubt = self._doubt or f"line {position + 1}: {joins}. {_CHOICE}"
        return None

    def explain(self, error: csv.Error) -> str:
        self._lines.clear()
        cause = f'a quote is out of place ({error}); put the cell in quotes, and write each " in it twice'
        return (
            cause if self._is_sure else f"{cause}. If the file is written without quoting, pass --no-quoting"
        )

    def doubt(self) -> str | None:
        """At the file's end: a cell that may be several rows, if nothing showed that the file is quoted."""
        return None if self._is_sure else self._doubt

    def _are_alike(self, rows: list[list[str]]) -> bool:
        """Whether a column beside the quote's goes on through all the lines, as ids or labels do."""
        for cells in zip(*rows, strict=True):
            if any('"' in cell or not cell.strip() for cell in cells):
                continue
            are_numbers = {cell.strip().isdigit() for cell in cells}
            # Prose is full of commas, and seldom has tabs.
            if are_numbers == {True} or (self._separator == "\t" and len(are_numbers) == 1):
                return True
        return False


def _has_doubled_quote(cell: str) -> bool:
    return '""' in cell and cell != '""'
