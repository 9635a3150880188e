"""The launcher: resolve the source, freeze the tokenizer, and see the job through."""

import contextlib
import dataclasses
import datetime
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from shardmill.pipelines.events import Note
from shardmill.pipelines.output import OutputFolder
from shardmill.pipelines.pool import Pool, available_cores
from shardmill.pipelines.progress import Display, open_display
from shardmill.pipelines.sources.registry import build_text_source, listing_of, source_kind
from shardmill.pipelines.stages.commit import Outcome
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.storage import fingerprint_of
from shardmill.pipelines.tokenizer.remembered import obtain_tokenizer
from shardmill.schemas.config import MAX_SHARD_BYTES, DataConfig
from shardmill.schemas.errors import BuildError, ConfigError, DatasetError
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.quantities import format_size
from shardmill.schemas.urls import absolute

_LIBRARIES = ("shardmill", "apache-beam", "pyarrow", "transformers", "tokenizers", "gigatoken")


@dataclasses.dataclass(frozen=True)
class BuildResult:
    output_dir: str
    manifest: Manifest
    report: dict[str, Any]
    """The content of build.json."""
    already_built: bool
    """Whether the folder held this very dataset, so that nothing was done."""


def build_shards(config: DataConfig, *, progress: bool = False) -> BuildResult:
    """Build the dataset that `config` describes, or raise a `ShardmillError` that says why not.

    Notes and warnings go to the logger `shardmill`; with `progress`, to stderr with a live display.
    """
    if config.output_dir is None:
        raise ConfigError("there is no folder to write to; give --out (output_dir)")
    if "://" in config.output_dir:
        raise ConfigError(f"--out must be a local folder, and {config.output_dir} is a URL")
    if absolute(config.output_dir) in map(absolute, config.data_files):
        raise ConfigError(
            f"{config.output_dir} is both the corpus and --out; give the dataset its own folder"
        )
    output = OutputFolder(Path(os.path.expanduser(config.output_dir)).absolute())
    with open_display(progress) as display:
        with _quiet_libraries():
            built = _build(config, output, display)
        report = output.report()
        for warning in report.get("warnings", []):
            display.show(Note(warning, warning=True))
    return BuildResult(os.path.expanduser(config.output_dir), Manifest.read(output.path), report, not built)


def _build(config: DataConfig, output: OutputFolder, display: Display) -> bool:
    started = time.time()
    source = build_text_source(config)
    listing = listing_of(source, config)
    for note in listing.notes:
        display.show(Note(note))
    workers = config.workers or available_cores()

    with output.claim():
        existing = output.existing()
        # Importing Beam and freezing a tokenizer each take seconds, so they run side by side.
        with Pool(1, display.show) as freezer:
            freezing = freezer.submit(obtain_tokenizer, config, output.draft)
            from shardmill.pipelines.job import run_job
            from shardmill.pipelines.runner import LocalRunner, check_beam_options

            check_beam_options(config.beam_options)
            tokenizer = freezing.result()
        settings = tokenizer.decide_markers(config.settings())
        recipe = Recipe(
            settings, tokenizer, source_kind(config), source.source_fingerprint(), output.parts, output.draft
        )
        _check_shard_size(recipe)
        inputs = fingerprint_of(
            [settings.model_dump(), tokenizer.identity.fingerprint, recipe.source_fingerprint, listing.stamp]
        )
        if existing and not config.overwrite:
            _require_same(existing, output, inputs)
            return False

        report = {
            "inputs_fingerprint": inputs,
            "locations": [absolute(path) for path in config.data_files],
            "notes": listing.notes,
            # These may hold credentials.
            "config": config.model_dump(exclude={"data_files", "source_options", "beam_options"}),
            "engine": {"name": tokenizer.engine, "reason": tokenizer.engine_reason},
            "workers": workers,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
            "started": datetime.datetime.fromtimestamp(started, datetime.UTC).isoformat(timespec="seconds"),
        }

        def publish(outcome: Outcome) -> None:
            ending = {"seconds": round(time.time() - started, 2), "warnings": outcome.warnings}
            output.publish(outcome.manifest, report | ending)

        display.show(Note(f"Engine: {tokenizer.engine} ({tokenizer.engine_reason})"))
        display.begin(listing.size, settings)
        pool = Pool(workers, display.show)
        _supervise(
            pool, lambda: run_job(LocalRunner(recipe, pool, config.beam_options), listing.tasks, publish)
        )
    return True


def _supervise(pool: Pool, job: Callable[[], None]) -> None:
    """The job runs in a thread, so that Ctrl-C reaches this one. Closing the pool then ends the job.

    The thread is not waited for, since it may be waiting on a host.
    """
    with ThreadPool(1) as thread, pool:
        try:
            thread.apply(job)
        except Exception as error:
            raise (pool.failure or error) from None


def _check_shard_size(recipe: Recipe) -> None:
    size, row_bytes = recipe.settings.shard_size, recipe.settings.max_seq_len * recipe.dtype.itemsize
    if size and not row_bytes <= size <= MAX_SHARD_BYTES:
        raise ConfigError(
            f"--shard-size is {format_size(size)}, but a shard holds from one row ({format_size(row_bytes)}) "
            f"to 2 GiB; write a size such as 128MB"
        )


def _require_same(existing: Manifest, output: OutputFolder, inputs: str) -> None:
    if output.report().get("inputs_fingerprint") != inputs:
        raise BuildError(
            f"{output.path} already holds a dataset, built from other files or with other settings; "
            "pass --overwrite to replace it, or choose another --out"
        )
    try:
        for file in existing.files():
            file.check_size(output.path)
    except DatasetError as error:
        raise BuildError(f"{error}, or pass --overwrite to build it again") from None


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Silence Beam's noise, and httpx, which logs signed URLs."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("apache_beam", "httpx2"))}
    # Beam also logs to the root logger, and would give it a handler if it had none.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        root.removeHandler(handler)
