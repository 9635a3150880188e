"""Run the job on a dask.distributed cluster.

Beam's DaskRunner ignores `Reshuffle`, computes a side input anew for each task that reads it, and holds all
of a stage's results at once. So the launcher goes through the stages itself, and hands Dask their tasks.
"""

import contextlib
import functools
import itertools
import os
import pickle
import queue
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import distributed

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import OpenCorpus
from shardmill.pipelines.runners.base import Runner
from shardmill.pipelines.runners.dask_driver import run_stages
from shardmill.pipelines.runtime.code_version import code_fingerprint, engine_versions, require_same_code
from shardmill.pipelines.runtime.events import note, warn
from shardmill.pipelines.runtime.pool import ONE_THREAD, available_cores
from shardmill.pipelines.stage import Result, Task, Work, run_task
from shardmill.pipelines.stages.tokenize.waves import first_wave
from shardmill.pipelines.tokenizer import load_encoder
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, ConfigError, ShardmillError

_WATCH_SECONDS = 30
# Enough to keep any cluster busy, and few enough for the scheduler.
_MOST_QUEUED_TASKS = 20_000
# These of Beam's options for Dask are not the client's.
_BAG_OPTIONS = ("npartitions", "partition_size", "lazy_side_inputs")


class OnDask(Runner):
    def __init__(self, config: DataConfig) -> None:
        from apache_beam.runners.dask.dask_runner import DaskOptions  # Workers need not import Beam.

        from shardmill.pipelines.runners.options import parse_beam_options

        super().__init__(config)
        if config.worker_python:
            raise ConfigError("Dask's workers have their own Python; leave out --worker-python")
        if not parse_beam_options(config.beam_options).keys() & {"address", "scheduler_file"}:
            raise ConfigError(
                "the DaskRunner needs a cluster; start one with `dask scheduler` and `dask worker`, and add "
                "`-- --dask_client_address=tcp://HOST:8786`"
            )
        given = DaskOptions(config.beam_options).get_all_options(drop_default=True, current_only=True)
        self._options = {name: value for name, value in given.items() if name not in _BAG_OPTIONS}
        self._opened = contextlib.ExitStack()

    @functools.cached_property
    def _client(self) -> distributed.Client:
        with _explained():
            return self._opened.enter_context(distributed.Client(**self._options))

    def choose_workers(self, context: BuildContext, folder: str | None = None) -> tuple[None, None]:
        """Test one worker of each environment. A worker that comes later tests itself, at its first task."""
        with _explained():
            versions = self._client.run(engine_versions, on_error="ignore")
        addresses = {str(engines): [address] for address, engines in versions.items()}
        call = pickle.dumps((_test_engines, context, folder or context.workspace.draft))
        for workers in list(addresses.values()) or [[]]:
            list(_results(self._client, "Test the tokenizer", iter([call]), workers))
        return None, None

    def run(self, context: BuildContext, corpus: OpenCorpus) -> None:
        def run_tasks(stage: str, work: Work[Task, Result], tasks: Iterable[Task]) -> Iterator[Result]:
            # Pickled here, or Dask would search them for tasks of its own, and rebuild their containers.
            return _results(self._client, stage, (pickle.dumps((work, context, task)) for task in tasks))

        # More workers may yet come.
        cores = max(sum(self._client.nthreads().values()), self._config.workers or available_cores())
        run_stages(context, first_wave(context, corpus.listing.tasks, cores), run_tasks)

    def close(self) -> None:
        self._opened.close()


def _test_engines(context: BuildContext, folder: str) -> None:
    load_encoder(context.tokenizer, folder)


def _results(
    client: distributed.Client, stage: str, calls: Iterator[bytes], workers: Sequence[str] = ()
) -> Iterator[Any]:
    """`workers` get the calls, unless they have gone."""
    where = {"workers": workers, "allow_other_workers": True} if workers else {}
    ended: queue.SimpleQueue[distributed.Future[bytes]] = queue.SimpleQueue()
    running: set[distributed.Future[bytes]] = set()
    code, priorities = code_fingerprint(), itertools.count(0, -1)
    for round_number in itertools.count():
        for call in itertools.islice(calls, _MOST_QUEUED_TASKS - len(running)):
            with _explained():
                future = client.submit(
                    _run, code, call, key=f"{stage}-{uuid.uuid4().hex}", priority=next(priorities), **where
                )
            running.add(future)
            future.add_done_callback(ended.put)
        if not running:
            return
        if not round_number:
            note(f"{stage}: running on {client.dashboard_link or 'Dask'}")
        with _explained():
            future = _next_ended(client, ended)
            result = pickle.loads(future.result())
        running.remove(future)
        future.release()
        yield result


def _next_ended(client: distributed.Client, ended: "queue.SimpleQueue[distributed.Future[bytes]]") -> Any:
    while True:
        with contextlib.suppress(queue.Empty):
            return ended.get(timeout=_WATCH_SECONDS)
        if not client.nthreads():
            warn("the cluster has no worker; the job waits for one")


def _run(code: str, call: bytes) -> bytes:
    require_same_code(code)
    os.environ.update(ONE_THREAD)
    return pickle.dumps(run_task(*pickle.loads(call)))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ShardmillError:
        raise
    except Exception as error:
        raise BuildError(
            f"the job failed on Dask ({type(error).__name__}: {error}). Check the scheduler and the workers' "
            "logs; the same command goes on from what is finished"
        ) from error
