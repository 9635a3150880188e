"""Run the job on a service that takes Beam's portable graphs, such as Flink's or Spark's."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions

from shardmill.pipelines.beam_stages import Executor, Job, LaunchedBuild
from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import OpenCorpus, OpenOutput
from shardmill.pipelines.runners.base import Runner
from shardmill.pipelines.runners.engines import choose_engines, worker_python
from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.runners.wheel import build_wheel
from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.runtime.pool import available_cores
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.storage.base import store_file
from shardmill.pipelines.tokenizer import read_frozen_file
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, ConfigError

_EXTRAS = {"s3:": "s3", "gs:": "gcp"}


class OnPortableRunner(Runner):
    def __init__(self, config: DataConfig, output: OpenOutput, flags: list[str] | None = None) -> None:
        super().__init__(config)
        try:  # This also makes the runner's own options known.
            self._runner = type(beam.runners.create_runner(config.runner))
        except (ValueError, ImportError):
            raise ConfigError(
                f"there is no runner {config.runner!r}; --runner takes DirectRunner, DataflowRunner, "
                "DaskRunner, or a portable one of Beam's, such as PortableRunner, FlinkRunner or SparkRunner"
            ) from None
        self._flags = config.beam_options if flags is None else flags
        self._given = parse_beam_options(self._flags)
        if secrets := self._given.keys() & {"s3_secret_access_key", "s3_session_token"}:
            raise ConfigError(
                f"the runner would log and store --{min(secrets)}, and shardmill does not read it"
            )
        self._python = worker_python(config)
        self._engines: dict[str, str] | None = None
        self._extras = {"worker"}
        self._need_extras_for(output.folder.location, output.cache.location)

    def check_source(self, source: TextSource) -> None:
        if isinstance(source, FileSource):
            self._need_extras_for(*(piece.file.location for piece in source.files))

    def choose_workers(self, context: BuildContext, folder: str | None = None) -> tuple[None, None]:
        """The staged wheel requires the engines that passed the test here."""
        tokenizer = context.tokenizer
        with tempfile.TemporaryDirectory() as local:  # The other Python may be unable to read the store.
            for file in (tokenizer.identity.definition(), tokenizer.probe):
                store_file(local, file.path, [read_frozen_file(file, folder or context.workspace.draft)])
            self._engines = choose_engines(self._config, tokenizer, local, self._python).versions
        note(f"The workers get {' '.join(map('=='.join, self._engines.items()))}")
        return None, None

    def run(self, context: BuildContext, corpus: OpenCorpus) -> None:
        job = self._submit(context, corpus, self._pipeline([]), self._config.workers or available_cores())
        try:
            state = job.wait_until_finish()
        except KeyboardInterrupt:
            with contextlib.suppress(Exception):  # If it goes on, it stops at its next task.
                job.cancel()
            raise
        except Exception as error:
            raise job_failed("the job", error) from error
        if state != "DONE":
            raise job_failed("the job", RuntimeError(f"its state is {state}"))

    def _need_extras_for(self, *locations: str) -> None:
        self._extras |= {_EXTRAS[each[:3]] for each in locations if each[:3] in _EXTRAS}

    def _pipeline(self, defaults: list[str]) -> beam.Pipeline:
        """Beam checks the options here."""
        options = PipelineOptions(
            [*defaults, "--no_save_main_session", *self._flags], pipeline_type_check=False
        )
        try:
            return beam.Pipeline(self._runner(), options)
        except ValueError as error:
            raise ConfigError(f"{self._config.runner} would refuse these options. {error}") from None

    def _submit(self, context: BuildContext, corpus: OpenCorpus, pipeline: beam.Pipeline, cores: int) -> Any:
        job = Job(context, Executor(self._config.hub_token_secret), cores, is_stored=True)
        pipeline | LaunchedBuild(job, corpus, is_dry_run=not self.submits)
        with tempfile.TemporaryDirectory() as folder:
            setup = pipeline.options.view_as(SetupOptions)
            setup.extra_packages = [
                str(build_wheel(Path(folder), self._extras, self._engines)),
                *(setup.extra_packages or []),
            ]
            try:
                return pipeline.run()
            except Exception as error:
                raise job_failed(f"the job on {self._config.runner}", error) from error


def job_failed(job: str, error: Exception) -> BuildError:
    """Beam's message has the job's state, and the last traceback that a worker logged."""
    ours = re.findall(r"shardmill\.[\w.]+Error: ", str(error))
    cause = str(error).rpartition(ours[-1])[2] if ours else str(error).removesuffix(", Error:\nNone")
    cause = re.sub(r" \[while running '.*?'\]", "", cause).strip() or type(error).__name__
    return BuildError(
        f"{job} did not finish: {cause[-2000:]}\nThe same command goes on from what is finished"
    )
