"""From --runner to a runner. Each is imported only when chosen, since Beam takes seconds to load."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
from typing import Protocol

from shardmill.pipelines.job import Runner
from shardmill.pipelines.runtime.pool import Pool
from shardmill.pipelines.sources.base import TextSource
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError

_SECRET_NAME = re.compile(r"projects/[\w.:-]+/secrets/[\w-]+/versions/[\w-]+")


class Cluster(Runner, Protocol):
    @property
    def submits(self) -> bool:
        """False if it only checks and packages jobs."""

    def check_source(self, source: TextSource) -> None:
        """Raise if its workers cannot read this."""


def local_runner(config: DataConfig, pool: Pool) -> Runner:
    from shardmill.pipelines.runners.local import LocalRunner

    return LocalRunner(pool, config.beam_options)


def worker_python(config: DataConfig) -> str | None:
    """The interpreter that --worker-python names, once it is seen to have what a worker needs."""
    if not config.worker_python:
        return None
    if config.runner != "DirectRunner":
        raise ConfigError("--worker-python is for the DirectRunner; a cluster's workers have their own")
    python = shutil.which(os.path.expanduser(config.worker_python))
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ('shardmill', 'gigatoken'))))"
    with contextlib.suppress(OSError):
        if python and not subprocess.run([python, "-P", "-c", probe], capture_output=True).returncode:
            return os.path.abspath(python)
    raise ConfigError(
        f"--worker-python {config.worker_python} is no Python with shardmill[worker]; see `make worker`"
    )


def cluster_runner(config: DataConfig, output: str, cache: str) -> Cluster | None:
    """None for the DirectRunner. Raises if the options cannot work."""
    if config.hub_token_secret and not _SECRET_NAME.fullmatch(config.hub_token_secret):
        # Not quoted, since it may be the token itself.
        raise ConfigError(
            "--hub-token-secret takes a name, never the token: projects/PROJECT/secrets/NAME/versions/latest"
        )
    if config.runner == "DataflowRunner":
        _require("gcp", "gcsfs", "apitools")
        from shardmill.pipelines.runners.dataflow import OnDataflow

        return OnDataflow(config, output, cache)
    if config.runner == "DaskRunner":
        _require("dask", "distributed")
        from shardmill.pipelines.runners.dask import OnDask

        return OnDask(config.beam_options)
    return None


def _require(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError(f"this runner needs more libraries; install shardmill with its [{extra}] extra")
