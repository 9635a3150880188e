"""Run the job on Google Cloud Dataflow."""

import itertools
import pickle
import re
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner, DataflowRuntimeException

from shardmill.pipelines import events
from shardmill.pipelines.fingerprint import fingerprint_of
from shardmill.pipelines.runners.graph import Parcel, connect
from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.runners.wheel import build_wheel
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.local_file import LocalFile
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.remote.through_datasets import DatasetsPiece
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.stage import Stage
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, ConfigError, JobLeftRunningError
from shardmill.schemas.io.hub import hub_token_for
from shardmill.schemas.urls import is_object_url

_CONSOLE = "https://console.cloud.google.com/dataflow/jobs"
_CANNOT_SEE = "is on this machine, which Dataflow's workers cannot see"


class OnDataflow:
    """Everything that can be checked is checked on creation, and by `check_source`, before any job starts."""

    def __init__(self, config: DataConfig, output: str, cache: str) -> None:
        for flag, location in (("--out", output), ("--cache-dir", cache)):
            if not is_object_url(location):
                raise ConfigError(f"{flag} {location} {_CANNOT_SEE}; give a gs:// folder")
        # Beam's --dry_run wants a value, unlike its other switches.
        pairs = itertools.zip_longest(config.beam_options, config.beam_options[1:], fillvalue="-")
        self._flags = [
            f"{flag}=True" if (flag, after[:1]) == ("--dry_run", "-") else flag for flag, after in pairs
        ]
        given = parse_beam_options(self._flags)
        for name in ("project", "region"):
            if not given.get(name):
                raise ConfigError(
                    f"Dataflow needs a {name}; add `-- --{name}=NAME`, or {name.upper()}=NAME to make"
                )
        if secrets := given.keys() & {"s3_secret_access_key", "s3_session_token"}:
            raise ConfigError(
                f"Dataflow would log and store --{min(secrets)}, and shardmill does not read it"
            )
        if given.get("template_location"):
            raise ConfigError(
                "a build's job runs once, so it makes no template; leave out --template_location"
            )
        self._secret = config.hub_token_secret
        self._project, self._region = given["project"], given["region"]
        self._extras = {"worker", "gcp"} | ({"s3"} if "s3:" in (output[:3], cache[:3]) else set())
        self._defaults = {
            "temp_location": f"{cache}/dataflow",
            # Dataflow refuses a second job of one name, and so a second build of one folder.
            "job_name": f"shardmill-{fingerprint_of(output)[:12]}",
        }
        self._defaults = {name: value for name, value in self._defaults.items() if name not in given}
        if not (self._defaults | given)["temp_location"].startswith("gs://"):
            raise ConfigError(
                "Dataflow needs a folder on GCS for itself; add `-- --temp_location=gs://BUCKET/tmp`"
            )
        self.submits = not given.get("dry_run")
        self._pipeline()

    def check_source(self, source: TextSource) -> None:
        files = source.files if isinstance(source, FileSource) else ()
        for piece in files:
            file = piece.file
            if isinstance(file, LocalFile):
                raise ConfigError(f"{file.location} {_CANNOT_SEE}; copy the corpus to gs://")
            if isinstance(file, RemoteFile) and file.address.url != file.location:
                raise ConfigError(
                    f"the URL of {file.location} has a password or a query, which may be a secret "
                    "and would be stored with the job; copy the corpus to gs://"
                )
            if isinstance(piece, DatasetsPiece):
                raise ConfigError(
                    f"only `datasets` reads {file.location}, and workers lack it; use the DirectRunner"
                )
            if self.submits and urlsplit(file.location).hostname in ("localhost", "127.0.0.1", "::1"):
                raise ConfigError(f"{file.location} {_CANNOT_SEE}; copy the corpus to gs://")
            if file.location.startswith("s3://"):
                self._extras.add("s3")
        if "s3" in self._extras:
            _warn("Dataflow's workers get none of your AWS settings, so their image must have its own")
        if files and not self._secret and hub_token_for(files[0].file.location):
            _warn("without --hub-token-secret, workers read the Hub anonymously, and no gated dataset")

    def run(self, recipe: Recipe, stages: Sequence[Stage], state: Any) -> Any:
        workspace, data = recipe.workspace, pickle.dumps(state)
        name = f"{workspace.scratch}/{uuid.uuid4().hex}"
        start, end = Parcel.of(f"{name}.input", data), f"{name}.output"
        if self.submits:
            workspace.storage.write(start.location, [data])
        pipeline = self._pipeline()
        connect(pipeline, recipe, stages, start, end, self._secret)
        job = self._submit(pipeline)
        if not self.submits:
            return []
        is_last = stages[-1].ends_job
        _wait(job, f"{_CONSOLE}/{self._region}/{job.job_id()}?project={self._project}", is_last)
        return None if is_last else pickle.loads(workspace.storage.read(end))

    def _pipeline(self) -> beam.Pipeline:
        """Beam checks the options here."""
        flags = [*(f"--{name}={value}" for name, value in self._defaults.items()), "--no_save_main_session"]
        try:
            return beam.Pipeline(
                DataflowRunner(), PipelineOptions([*flags, *self._flags], pipeline_type_check=False)
            )
        except ValueError as error:
            raise ConfigError(f"Dataflow would refuse these options. {error}") from None

    def _submit(self, pipeline: beam.Pipeline) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            setup = pipeline.options.view_as(SetupOptions)
            setup.extra_packages = [
                str(build_wheel(Path(folder), self._extras)),
                *(setup.extra_packages or []),
            ]
            try:
                return pipeline.run()
            except Exception as error:
                raise BuildError(f"Dataflow did not take the job: {type(error).__name__}: {error}") from error


def _warn(text: str) -> None:
    events.emit(events.Note(text, warning=True))


def _wait(job: Any, address: str, is_last: bool) -> None:
    if is_last:
        sequel = "It writes the manifest itself, so this command need not wait for it"
    else:
        sequel = "Under a limit, more jobs follow it; the same command submits them"
    events.note(f"The job is at {address}\n{sequel}.")
    try:
        job.wait_until_finish()
    except DataflowRuntimeException as error:
        # Beam's message is the state, and then the last traceback that a worker logged.
        ours = re.findall(r"shardmill\.schemas\.errors\.\w+: ", str(error))
        cause = str(error).rpartition(ours[-1])[2] if ours else str(error).removesuffix(", Error:\nNone")
        raise BuildError(
            f"the job at {address} did not finish: {cause[-2000:]}\n"
            "The same command goes on from what is finished"
        ) from error
    except (KeyboardInterrupt, Exception) as error:
        raise JobLeftRunningError(f"stopped watching, but the job goes on at {address}\n{sequel}") from error
