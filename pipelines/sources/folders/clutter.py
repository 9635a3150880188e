"""What lies among a corpus's files and is no part of it."""

import collections
import re

from shardmill.pipelines.sources.formats.piece import Reading

ABOUT = "hidden, or about the corpus"
LEFTOVER = "left by an unfinished job"
UNKNOWN = "of no known format"

_MARKER = re.compile(
    r"(readme|licen[sc]e|notice|(md5|sha\d+|check)sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|(common_)?metadata|spark_metadata|(started|committed)_\d+)"
    r"|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# Where Spark, Hadoop, Hive and Beam keep attempts that they have not committed.
_STAGING = re.compile(r"_temporary|__magic(_job-.+)?|_(task_)?tmp\.-ext-\d+|_tmp\.\d+_\d+.*|beam-temp-.+")
_UNFINISHED = re.compile(r".*(\.(te?mp|part|partial|incomplete|inprogress|crdownload|crc|_COPYING_)|~)")


def is_marker(name: str) -> bool:
    return bool(_MARKER.fullmatch(name))


def clutter_kind(name: str, reading: Reading) -> str | None:
    """Why a file or folder of this name is passed over, if it is."""
    if name.startswith(".") or _MARKER.fullmatch(name):
        return ABOUT
    # Without --format, an unfinished file is one of no known format.
    if _STAGING.fullmatch(name) or (reading.format and _UNFINISHED.fullmatch(name)):
        return LEFTOVER
    return None


class PassedOver:
    """Counts files by the reason, and keeps the first few to name them."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.examples: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, reason: str, location: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= 3:
            self.examples[reason].append(location)

    def notes(self) -> list[str]:
        return [
            f"Passed over {count:,} ({reason}): {', '.join(self.examples[reason])}{', ...' * (count > 3)}"
            for reason, count in self.counts.items()
        ]
