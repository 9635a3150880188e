"""What `build_shards` returns."""

import dataclasses
from typing import Any

from shardmill.pipelines.stages.forecast import Forecast
from shardmill.schemas.errors import BuildError
from shardmill.schemas.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class BuildResult:
    output_dir: str
    cache_dir: str
    cache_bytes: int = 0
    """All that is in the cache now, other builds' tokens included."""
    report: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The content of build.json."""
    already_built: bool = False
    """Whether the folder held this very dataset, so that nothing was done."""
    forecast: Forecast | None = None
    """Of `dry_run`."""
    _manifest: Manifest | None = None
    marker_tokens: tuple[str | None, str | None] = (None, None)
    """How BOS and EOS are spelt."""

    @property
    def is_dry_run(self) -> bool:
        return self._manifest is None

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            raise BuildError("a dry run builds nothing, so there is no manifest")
        return self._manifest
