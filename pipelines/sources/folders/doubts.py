"""Warnings about which files are read: held-out data, and text that comes twice."""

import re
from collections.abc import Iterable, Sequence

from shardmill.pipelines.sources.formats.streams import DECOMPRESSORS, suffix_of
from shardmill.schemas.quantities import plural

MAP_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")
"""What `Dataset.map` and `filter` write beside a dataset's own files."""


class Doubt(str):
    """A note that is shown as a warning."""


def first_few(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:3]) + ", ..." * (count > 3)


def held_out_doubt(names: Sequence[str], count: int) -> Doubt:
    return Doubt(
        f"reading {plural(count, 'file')} as training data, though the name suggests held-out data: "
        f"{first_few(names, count)}. To leave such files out, give only the training files, by name or with "
        "a glob; unpack an archive for that. If no file at all is held out, --split all reads every split "
        "without this warning"
    )


def repeat_doubt(what: str) -> Doubt:
    return Doubt(f"{what}. Both are read, so documents may come twice; remove one, or name the files to read")


def without_compression(path: str) -> str:
    suffix = suffix_of(path)
    return path[: -len(suffix)] if suffix in DECOMPRESSORS else path


def repeats_by_name(paths: Iterable[str]) -> list[Doubt]:
    """For `a.jsonl` beside `a.jsonl.gz`, and for a cache of `Dataset.map` beside the dataset."""
    seen: dict[str, str] = {}
    twins, arrows = [], {}
    for path in paths:
        if (first := seen.setdefault(without_compression(path), path)) != path:
            twins.append(f"{first} and {path}")
        if path.endswith(".arrow"):
            arrows[bool(MAP_CACHE.search(path))] = path
    found = [f"some names differ only in compression: {first_few(twins, len(twins))}"] if twins else []
    if len(arrows) == 2:
        found.append(f"{arrows[True]} looks like a cache that `datasets` made of {arrows[False]}")
    return list(map(repeat_doubt, found))
