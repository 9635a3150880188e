"""What lies among a corpus's files and is no part of it."""

import collections
import re

from shardmill.pipelines.sources.folders.doubts import Doubt, first_few
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.quantities import plural

ABOUT = "hidden, or about the corpus"
CACHE = "a cache of a saved dataset"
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
# What Spark, Hadoop, Hive and Beam name their output.
_JOB_PART = re.compile(r"(^|/)(part-([a-z]-)?\d{5}[^/]*|\d{6}_\d|[^/]*-\d{5}-of-\d{5})(\.(gz|bz2|zst))?$")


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
        self.job_parts: list[str] = []
        """The files of no known format that are named like a job's output, and so are likely the corpus."""

    def add(self, reason: str, location: str) -> None:
        self.counts[reason] += 1
        if reason == UNKNOWN and _JOB_PART.search(location):
            self.job_parts.append(location)
        if self.counts[reason] <= 3:
            self.examples[reason].append(location)

    def notes(self) -> list[str]:
        return [
            f"Passed over {count:,} ({reason}): {first_few(self.examples[reason], count)}"
            for reason, count in self.counts.items()
        ]

    def doubts(self) -> list[Doubt]:
        """For when other files are read, so that no error tells of these."""
        count = len(self.job_parts)
        text = (
            f"not reading {plural(count, 'file')} named like a job's output, as the name gives no format: "
            f"{first_few(self.job_parts, count)}. To read such files, name their format with --format"
        )
        return [Doubt(text)] if count else []
