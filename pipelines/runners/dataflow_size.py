"""How many workers to ask Dataflow for.

It scales by the bytes and the throughput of a stage's elements, and sees neither in our few tiny ones. Left
alone, it may stay on a few workers, and would allow itself thousands.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmill.pipelines.sources.base import Listing
from shardmill.schemas.quantities import plural
from shardmill.schemas.settings import Settings

# About a quarter of an hour of tokenizing.
_SOURCE_BYTES_PER_CORE = 10 * 10**9
_SOURCE_BYTES_PER_TOKEN, _SOURCE_BYTES_PER_DOCUMENT = 4, 4000
_UNSIZED_FILE_BYTES = 10**9
_MOST_FIRST_CORES, _HEADROOM = 256, 4
_FLOOR = "min_num_workers="


class Fleet(NamedTuple):
    floor: int
    ceiling: int
    cores_each: int
    flags: list[str]
    """For Beam. They say only what the user has left open."""

    @property
    def first_cores(self) -> int:
        return self.floor * self.cores_each

    def describe(self) -> str:
        return (
            f"Dataflow gets {self.floor:,} to {plural(self.ceiling, 'worker')} of "
            f"{plural(self.cores_each, 'vCPU')}; for others, add `-- --num_workers=N --max_num_workers=N`"
        )


def size_fleet(settings: Settings, listing: Listing, given: Mapping[str, Any]) -> Fleet:
    """`given` are the user's Beam options, which win."""
    size = listing.most_tasks * _UNSIZED_FILE_BYTES if listing.size is None else listing.size
    limits = (
        (settings.max_tokens, _SOURCE_BYTES_PER_TOKEN),
        (settings.max_samples, _SOURCE_BYTES_PER_DOCUMENT),
    )
    size = min([size, *(limit * each for limit, each in limits if limit)])
    cores = max(1, min(-(-size // _SOURCE_BYTES_PER_CORE), listing.most_tasks, _MOST_FIRST_CORES))
    # As in n2-standard-8, n2-standard-8-lssd and custom-8-32768. Without one, a batch worker has one vCPU.
    named = re.search(r"-(\d+)(-|$)", given.get("machine_type") or "")
    cores_each = int(named[1]) if named else 1

    options = [*given.get("dataflow_service_options", []), *given.get("experiments", [])]
    floors = [each.removeprefix(_FLOOR) for each in options if each.startswith(_FLOOR)]
    own_floor = int(floors[-1]) if floors and floors[-1].isdecimal() else None
    floor = own_floor or given.get("num_workers") or -(-cores // cores_each)
    ceiling = given.get("max_num_workers") or max(
        floor, given.get("num_workers", 0), -(-_HEADROOM * cores // cores_each)
    )
    floor = min(floor, ceiling)
    defaults = {"num_workers": floor, "max_num_workers": ceiling}
    flags = [f"--{name}={value}" for name, value in defaults.items() if name not in given]
    if given.get("autoscaling_algorithm") == "NONE":
        ceiling = floor
    elif not floors:
        flags.append(f"--dataflow_service_options={_FLOOR}{floor}")
    return Fleet(floor, ceiling, cores_each, flags)
