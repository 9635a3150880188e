"""One row of the table: two figures from one run, and the target for their ratio."""

import operator
from typing import NamedTuple

HEADER = "| What | Medians | Ratio | Target | |\n|---|---|---|---|---|"


class Ratio(NamedTuple):
    what: str
    top: float
    bottom: float
    unit: str
    target: str = ""
    """Such as `at most 2`."""

    @property
    def value(self) -> float:
        return self.top / self.bottom

    @property
    def verdict(self) -> str:
        if not self.target:
            return ""
        compare = operator.le if self.target.startswith("at most") else operator.ge
        return "met" if compare(self.value, float(self.target.split()[-1])) else "MISSED"

    def __str__(self) -> str:
        digits = 2 if self.unit == "s" else 0
        medians = f"{self.top:,.{digits}f} / {self.bottom:,.{digits}f} {self.unit}"
        return f"| {self.what} | {medians} | {self.value:.2f} | {self.target} | {self.verdict} |"
