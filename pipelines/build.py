"""The launcher: list the corpus, freeze the tokenizer, and see the job through on the named runner."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from shardmill.pipelines.launch import already_built, prepare
from shardmill.pipelines.launch.forecast import Forecast, make_forecast
from shardmill.pipelines.launch.prepare import OpenCorpus, OpenOutput
from shardmill.pipelines.parts.cache import TokenCache
from shardmill.pipelines.runners.choose import Runner, choose_runner
from shardmill.pipelines.runtime.events import note, warn
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.runtime.progress import Display, open_display, quiet_libraries
from shardmill.pipelines.sources.registry import build_text_source
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, JobLeftRunningError, ShardmillError
from shardmill.schemas.io.urls import is_object_url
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
    """Whether the folder held this very dataset, and so was left as it is."""
    compared: bool = False
    """Whether it took building the dataset again to know that."""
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


def build_shards(config: DataConfig, *, progress: bool = False) -> BuildResult:
    """Build the dataset that `config` describes, or raise a `ShardmillError` that says why not.

    Notes and warnings go to the logger `shardmill`; with `progress`, to stderr with a live display.
    """
    with open_display(progress) as display, quiet_libraries():
        output = prepare.open_output(config)
        runner = choose_runner(config, output)
        source = build_text_source(config)
        runner.check_source(source)
        corpus = prepare.open_corpus(config, source)
        if config.dry_run or not runner.submits:
            fields = _dry_run(config, output, corpus, runner)
        else:
            with output.folder.workspace.locked(), _entered(output), contextlib.closing(runner):
                fields = _build(config, output, corpus, runner, display)
            fields["cache_bytes"] = output.cache.size()
        return BuildResult(os.path.expanduser(config.output_dir or ""), output.cache.location, **fields)


def _dry_run(config: DataConfig, output: OpenOutput, corpus: OpenCorpus, runner: Runner) -> dict[str, Any]:
    """Ours or Beam's. Neither touches the output or the cache."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = run_in_subprocess(obtain_tokenizer, prepare.tokenizer_request(config, corpus), folder)
        context = prepare.make_context(config, output, corpus, tokenizer, folder)
        if config.dry_run:
            runner.announce(context, corpus)
            if config.dedup != "none":
                note("A sample cannot show the duplicates, so the estimates include them.")
            return {"forecast": make_forecast(context, corpus.listing, folder)}
        runner.choose_workers(context, folder)
        runner.run(context, corpus)
        return {}


def _build(
    config: DataConfig, output: OpenOutput, corpus: OpenCorpus, runner: Runner, display: Display
) -> dict[str, Any]:
    folder = output.folder
    existing = folder.inspect()
    tokenizer = runner.start(folder.workspace.draft, corpus, will_build=not existing or config.overwrite)
    context = already_built.with_existing(prepare.make_context(config, output, corpus, tokenizer), existing)
    if is_built := already_built.is_built(context, corpus.listing):
        folder.remove_litter()
    else:
        note(f"Engine: {tokenizer.engine.name} ({tokenizer.engine.reason})")
        workers, their_versions = runner.choose_workers(context)
        context = dataclasses.replace(context, workers=workers)
        prepare.begin_build_info(context, config, corpus, their_versions)
        display.begin(corpus.listing.size, context.settings)
        runner.run(context, corpus)
    manifest, info = folder.manifest(), folder.build_info()
    is_ours = manifest == existing if context.only_compares else folder.is_published()
    if not manifest or not is_ours:
        raise BuildError(f"the job has ended, but a newer build has taken {folder.location} over")
    for warning in info.get("warnings", []):
        warn(warning)
    markers = (tokenizer.bos_token, tokenizer.eos_token)
    return {
        "_manifest": manifest,
        "report": info,
        "already_built": context.only_compares,
        "compared": context.only_compares and not is_built,
        "marker_tokens": markers,
    }


@contextlib.contextmanager
def _entered(output: OpenOutput) -> Iterator[None]:
    """However the build ends, it leaves only a dataset or finished work, unless its job goes on elsewhere."""
    workspace = output.folder.workspace
    workspace.enter()
    if not is_object_url(workspace.output):  # We have the lock, so any other build is dead.
        workspace.take_over()
        output.cache.tidy()
    try:
        yield
    except JobLeftRunningError:
        raise
    except BaseException:
        with contextlib.suppress(ShardmillError):  # Storage that is down must not hide the first error.
            _clean_up(output)
            for location in workspace.finished_folders():
                note(f"The next build goes on from the finished work in {location}; or else delete that.")
        raise
    _clean_up(output)


def _clean_up(output: OpenOutput) -> None:
    TokenCache.single_use(output.folder.workspace).tidy()
    output.folder.clean_up()
    output.cache.tidy()
