"""The arguments that the sources of files share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.sources.formats.choose import require_known_format
from shardmill.pipelines.sources.formats.piece import Parsing, Reading
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING, Fetching
from shardmill.pipelines.sources.selection.wanted import Wanted
from shardmill.schemas.config import DataConfig, as_tuple


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Parsing):
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    fetching: Fetching = DEFAULT_FETCHING

    def reading(self, text_column: str | Sequence[str]) -> Reading:
        require_known_format(self.format)
        return Reading(as_tuple(text_column), **_parsing_of(self))

    def wanted(self, split: str, dataset_config: str | None, glob: str = "") -> Wanted:
        return Wanted(split, dataset_config, as_tuple(self.include), as_tuple(self.exclude), glob)


def options_of(config: DataConfig) -> dict[str, Any]:
    """`SourceOptions`' fields."""
    fetching = Fetching.of(config)
    return dict(_parsing_of(config), include=config.include, exclude=config.exclude, fetching=fetching)


def _parsing_of(values: Parsing | DataConfig) -> dict[str, Any]:
    return {field.name: getattr(values, field.name) for field in dataclasses.fields(Parsing)}
