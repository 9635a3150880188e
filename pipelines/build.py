"""The launcher: resolve the source, freeze the tokenizer, and see the job through."""

import contextlib
import datetime
import json
import os
import platform
import tempfile
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from typing import Any

from shardmill.pipelines.already_built import doubts, inputs_fingerprint, require_same
from shardmill.pipelines.cache import TokenCache
from shardmill.pipelines.code_version import code_fingerprint, engine_versions, require_same_code
from shardmill.pipelines.events import Note
from shardmill.pipelines.forecast import make_forecast
from shardmill.pipelines.job import run_job
from shardmill.pipelines.locations import cache_location, output_location
from shardmill.pipelines.output import OutputFolder
from shardmill.pipelines.pool import Pool, available_cores, run_apart
from shardmill.pipelines.progress import Display, open_display, quiet_libraries
from shardmill.pipelines.result import BuildResult
from shardmill.pipelines.runners.choose import cluster_runner, local_runner, worker_python
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.folders.doubts import Doubt
from shardmill.pipelines.sources.registry import build_text_source, listing_of, source_kind
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import cache_key, preload
from shardmill.pipelines.tokenizer import (
    FrozenTokenizer,
    Workers,
    chat_eos_warning,
    faster_workers,
    obtain_tokenizer,
    warm_up,
)
from shardmill.pipelines.workspace import Workspace
from shardmill.schemas.config import MAX_SHARD_BYTES, DataConfig
from shardmill.schemas.errors import BuildError, ConfigError, JobLeftRunningError, ShardmillError
from shardmill.schemas.manifest import BUILD_FILE
from shardmill.schemas.quantities import format_size
from shardmill.schemas.urls import absolute, is_object_url

_LIBRARIES = ("shardmill", "apache-beam", "pyarrow", "transformers", "tokenizers", "gigatoken")
# These hold credentials, or may.
_UNREPORTED = {"data_files", "source_options", "beam_options", "hub_token_secret"}
_BYTES_PER_EARLY_WORKER = 2**23
# Their pieces need nothing that tokenizers 1.x would break, as a plug-in's may need transformers.
_BUILT_IN_SOURCES = ("local", "hf", "demo")


def build_shards(config: DataConfig, *, progress: bool = False) -> BuildResult:
    """Build the dataset that `config` describes, or raise a `ShardmillError` that says why not.

    Notes and warnings go to the logger `shardmill`; with `progress`, to stderr with a live display.
    """
    with open_display(progress) as display, quiet_libraries():
        launch = _Launch(config, display)
        if config.dry_run or (launch.cluster and not launch.cluster.submits):
            return launch.rehearse()
        return launch.build()


class _Launch:
    """Creating it checks the settings and lists the corpus, and writes nothing."""

    def __init__(self, config: DataConfig, display: Display) -> None:
        self._config, self._display = config, display
        self._started = datetime.datetime.now(datetime.UTC)
        self._early_warnings: list[str] = []
        location = output_location(config)
        self._output = OutputFolder(Workspace(location, uuid.uuid4().hex), config.overwrite)
        self._cache = TokenCache(cache_location(config, location), location)
        self._workers = config.workers or available_cores()
        self._worker_python = worker_python(config)
        self._worker_versions = None if config.has_foreign_workers else engine_versions()
        self.cluster = cluster_runner(config, location, self._cache.location)
        self._source = build_text_source(config)
        if self.cluster:
            self.cluster.check_source(self._source)
        self._listing = listing_of(self._source, config)
        for note in self._listing.notes:
            display.show(Note(note, warning=isinstance(note, Doubt)))
        self._early_warnings += [note for note in self._listing.notes if isinstance(note, Doubt)]

    def rehearse(self) -> BuildResult:
        """Our dry run or Beam's. Neither touches the output or the cache."""
        with tempfile.TemporaryDirectory() as folder:
            recipe = self._recipe(run_apart(obtain_tokenizer, self._config, folder))
            if self._config.dry_run:
                return self._result(forecast=make_forecast(recipe, self._listing, folder))
            assert self.cluster
            run_job(self.cluster, recipe, self._listing)
            return self._result()

    def build(self) -> BuildResult:
        config, output, show = self._config, self._output, self._display.show
        with output.workspace.locked(), self._entered(), contextlib.ExitStack() as pools:
            pool = pools.enter_context(Pool(self._workers, show, self._worker_python))
            existing = output.inspect()
            is_built = existing is not None and not output.overwrite
            # Importing Beam takes seconds, so the workers get ready meanwhile.
            with ThreadPool(1) as thread:
                preparing = thread.apply_async(self._prepare, (pool, not is_built))
                runner = self.cluster or local_runner(config, pool)
                recipe = preparing.get()
            if existing and is_built:
                require_same(existing, recipe, self._listing)
                self._leave_as_built(recipe)
            else:
                engine = recipe.tokenizer.engine
                show(Note(f"Engine: {engine.name} ({engine.reason})"))
                if self._take_faster_workers(recipe.tokenizer):
                    pools.close()
                    pool = pools.enter_context(Pool(self._workers, show, self._worker_python))
                    runner = local_runner(config, pool)
                text = json.dumps(self._begin_report(recipe)).encode()
                output.workspace.storage.write(f"{output.workspace.draft}/{BUILD_FILE}", [text])
                self._display.begin(self._listing.size, recipe.settings)
                run_job(runner, recipe, self._listing)
            manifest, report = output.manifest(), output.report()
        if not manifest or not (is_built or report.get("build_id") == output.workspace.build_id):
            raise BuildError(f"the job has ended, but a newer build has taken {output.location} over")
        for warning in report.get("warnings", []):
            show(Note(warning, warning=True))
        return self._result(
            _manifest=manifest,
            report=report,
            already_built=is_built,
            cache_bytes=self._cache.size(),
            marker_tokens=(recipe.tokenizer.bos_token, recipe.tokenizer.eos_token),
        )

    def _prepare(self, pool: Pool, will_build: bool) -> Recipe:
        config, draft = self._config, self._output.workspace.draft
        # A small corpus leaves some workers unstarted.
        early = min(self._workers, 1 + (self._listing.size or 0) // _BYTES_PER_EARLY_WORKER)
        early = early if will_build and not self.cluster else 0
        if self._worker_python:
            pool.submit(require_same_code, code_fingerprint()).result()
            self._worker_versions = pool.submit(engine_versions).result()
        with Pool(1, self._display.show) as apart:
            # Another environment has no transformers to freeze with.
            freezing = (apart if self._worker_python else pool).submit(obtain_tokenizer, config, draft)
            for _ in range(early - 1):
                pool.submit(preload)
            recipe = self._recipe(freezing.result())
        for _ in range(early):
            pool.submit(warm_up, recipe.tokenizer, draft)
        return recipe

    def _take_faster_workers(self, tokenizer: FrozenTokenizer) -> bool:
        """Whether they are in another environment than those that have started."""
        config = self._config
        if not self._worker_versions:
            return False
        given = Workers(self._worker_python, self._worker_versions)
        may_change = config.engine == "auto" and not given.python and source_kind(config) in _BUILT_IN_SOURCES
        chosen = faster_workers(tokenizer, self._output.workspace.draft, given, may_change)
        self._worker_python, self._worker_versions = chosen
        return chosen != given

    def _leave_as_built(self, recipe: Recipe) -> None:
        self._output.remove_litter()
        if self._config.remove_cache:
            self._cache.remove(filter(None, (cache_key(recipe, task) for task in self._listing.tasks)))
        for doubt in doubts(recipe, self._listing, self._config):
            self._display.show(Note(f"{doubt}; pass --overwrite to redo it", warning=True))

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """However the build ends, it leaves a dataset or nothing, unless its job goes on elsewhere."""
        self._output.workspace.enter()
        if not is_object_url(self._output.location):  # We have the lock, so any other build is dead.
            self._output.workspace.take_over()
            self._cache.tidy()
        try:
            yield
        except JobLeftRunningError:
            raise
        except BaseException:
            with contextlib.suppress(ShardmillError):  # Storage that is down must not hide the first error.
                self._clean_up()
            raise
        self._clean_up()

    def _clean_up(self) -> None:
        self._output.clean_up()
        self._cache.tidy()

    def _recipe(self, tokenizer: FrozenTokenizer) -> Recipe:
        config = self._config
        recipe = Recipe(
            settings=tokenizer.decide_markers(config.settings()),
            tokenizer=tokenizer,
            source_kind=source_kind(config),
            source_fingerprint=self._source.source_fingerprint(),
            output=self._output,
            cache=self._cache,
            remove_cache=config.remove_cache,
        )
        _check_shard_size(recipe)
        if warning := chat_eos_warning(tokenizer, config):
            self._early_warnings.append(warning)
            self._display.show(Note(warning, warning=True))
        return recipe

    def _begin_report(self, recipe: Recipe) -> dict[str, Any]:
        """build.json, which the job completes."""
        config, tokenizer = self._config, recipe.tokenizer
        return {
            "build_id": recipe.workspace.build_id,
            "inputs_fingerprint": inputs_fingerprint(recipe, self._listing.stamp),
            "locations": [absolute(path) for path in config.data_files],
            "revision": self._source.revision if isinstance(self._source, FileSource) else None,
            "cache": self._cache.location,
            "notes": [note for note in self._listing.notes if not isinstance(note, Doubt)],
            "warnings": self._early_warnings,
            "config": config.model_dump(exclude=_UNREPORTED),
            "engine": {"name": tokenizer.engine.name, "reason": tokenizer.engine.reason},
            "workers": None if self.cluster else self._workers,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
            "worker_versions": self._worker_versions,
            "started": self._started.isoformat(timespec="milliseconds"),
        }

    def _result(self, **fields: Any) -> BuildResult:
        return BuildResult(os.path.expanduser(self._config.output_dir or ""), self._cache.location, **fields)


def _check_shard_size(recipe: Recipe) -> None:
    size, row_bytes = recipe.settings.shard_size, recipe.settings.max_seq_len * recipe.dtype.itemsize
    if size and not row_bytes <= size <= MAX_SHARD_BYTES:
        raise ConfigError(
            f"--shard-size is {format_size(size)}, but a shard holds from one row ({format_size(row_bytes)}) "
            f"to 2 GiB; write a size such as 128MB"
        )
