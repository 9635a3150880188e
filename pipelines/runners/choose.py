"""From --runner to a runner. Each is imported only when chosen, since Beam takes seconds to load."""

import importlib.util
import re

from shardmill.pipelines.launch.prepare import OpenOutput
from shardmill.pipelines.runners.base import Runner as Runner
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError

_SECRET_NAME = re.compile(r"projects/[\w.:-]+/secrets/[\w-]+/versions/[\w-]+")


def choose_runner(config: DataConfig, output: OpenOutput) -> Runner:
    """Raises if the options cannot work."""
    if config.hub_token_secret and not _SECRET_NAME.fullmatch(config.hub_token_secret):
        # Not quoted, since it may be the token itself.
        raise ConfigError(
            "--hub-token-secret takes a name, never the token: projects/PROJECT/secrets/NAME/versions/latest"
        )
    if config.runner == "DirectRunner":
        from shardmill.pipelines.runners.local import OnThisMachine

        return OnThisMachine(config)
    if config.runner == "DataflowRunner":
        _require("gcp", "gcsfs", "apitools")
        from shardmill.pipelines.runners.dataflow import OnDataflow

        return OnDataflow(config, output)
    if config.runner == "DaskRunner":
        _require("dask", "distributed")
        from shardmill.pipelines.runners.dask import OnDask

        return OnDask(config)
    from shardmill.pipelines.runners.portable import OnPortableRunner

    return OnPortableRunner(config, output)


def _require(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError(f"this runner needs more libraries; install shardmill with its [{extra}] extra")
