"""Sizes and counts as people type and read them."""

import re
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([a-z]*)")
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def _parse(value: object, units: dict[str, int], examples: str) -> object:
    if not isinstance(value, str):
        return value
    match = _NUMBER.fullmatch(value.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"write it like {examples}")
    number = Decimal(match[1]) * units[match[2]]
    if number != int(number) and not match[2]:
        raise ValueError(f"write a whole number, like {examples}")
    return int(number)


def parse_size(value: object) -> object:
    """Bytes from text such as `128MB` or `1.5GiB`. Other types are left for pydantic to judge."""
    return _parse(value, _SIZE_UNITS, "128MB, 1.5GiB or 4096")


def parse_count(value: object) -> object:
    """A number from text such as `10B`, `1.5M` or `1e9`."""
    return _parse(value, _COUNT_UNITS, "5000, 100M, 10B or 1e9")


def format_size(size: float) -> str:
    """`size` bytes in decimal units, such as `128.0 MB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def plural(count: int, noun: str) -> str:
    """`1 row` or `2,048 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(paths: Sequence[str], count: int | None = None) -> str:
    more = (len(paths) if count is None else count) - 3
    shown = ", ".join(path[-300:] for path in paths[:3])
    return f"{shown} and {more:,} more" if more > 0 else shown
