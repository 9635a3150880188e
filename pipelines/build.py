"""The launcher: resolve the source, freeze the tokenizer, and see the job through."""

import contextlib
import dataclasses
import datetime
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shardmill.pipelines.events import Note
from shardmill.pipelines.output import OutputFolder
from shardmill.pipelines.pool import Pool, available_cores
from shardmill.pipelines.progress import Display, open_display
from shardmill.pipelines.sources.registry import build_text_source, source_kind
from shardmill.pipelines.stages.commit import Outcome
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.storage import fingerprint_of
from shardmill.pipelines.tokenizer.remembered import obtain_tokenizer
from shardmill.schemas.config import MAX_SHARD_BYTES, DataConfig
from shardmill.schemas.errors import BuildError, ConfigError, DatasetError
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.quantities import format_size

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
    output = OutputFolder(Path(config.output_dir).expanduser().absolute())
    with open_display(progress) as display:
        built = _build(config, output, display)
        report = output.report()
        for warning in report.get("warnings", []):
            display.show(Note(warning, warning=True))
    return BuildResult(os.path.expanduser(config.output_dir), Manifest.read(output.path), report, not built)


def _build(config: DataConfig, output: OutputFolder, display: Display) -> bool:
    started = time.time()
    source = build_text_source(config)
    listing = source.listing()
    for note in listing.notes:
        display.show(Note(note))
    workers = config.workers or available_cores()

    with output.claim(), _quiet_beam():
        existing = output.existing()
        # Importing Beam and freezing a tokenizer each take seconds, so they run side by side.
        with Pool(1, display.show) as freezer:
            freezing = freezer.submit(obtain_tokenizer, config, output.draft)
            from shardmill.pipelines import job

            pipeline = job.local_pipeline(config.beam_options)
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
            "locations": [os.path.abspath(os.path.expanduser(path)) for path in config.data_files],
            "config": config.model_dump(exclude={"beam_options"}),  # Those may hold credentials.
            "engine": {"name": tokenizer.engine, "reason": tokenizer.engine_reason},
            "workers": workers,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
            "started": datetime.datetime.fromtimestamp(started, datetime.UTC).isoformat(timespec="seconds"),
        }

        def publish(outcome: Outcome) -> None:
            ending = {"seconds": round(time.time() - started, 2), "warnings": outcome.warnings}
            output.publish(outcome.manifest, report | ending)

        display.show(Note(f"Engine: {tokenizer.engine} ({tokenizer.engine_reason})"))
        display.begin(listing.size)
        pool = Pool(workers, display.show)
        _run(pool, lambda: job.add_stages(pipeline, recipe, list(listing.tasks), pool, publish), pipeline.run)
    return True


def _run(pool: Pool, construct: Callable[[], None], run: Callable[[], Any]) -> None:
    """Beam runs in a thread, so that Ctrl-C reaches this one. Closing the pool then ends Beam's."""
    with ThreadPoolExecutor(1) as thread, pool:
        construct()
        error = thread.submit(lambda: run().wait_until_finish()).exception()
        if error:
            raise pool.failure or error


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
def _quiet_beam() -> Iterator[None]:
    """Silence Beam's log. Beam also logs to the root logger, and would give it a handler if it had none."""
    root, beam, handler = logging.getLogger(), logging.getLogger("apache_beam"), logging.NullHandler()
    level = beam.level
    root.addHandler(handler)
    beam.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        beam.setLevel(level)
        root.removeHandler(handler)
