"""Run the job on Google Cloud Dataflow."""

import itertools
from typing import Any
from urllib.parse import urlsplit

import httpx2
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
from apache_beam.runners.runner import PipelineState

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import CANNOT_SEE, OpenCorpus, OpenOutput
from shardmill.pipelines.runners.dataflow_size import Fleet, size_fleet
from shardmill.pipelines.runners.portable import OnPortableRunner, job_failed
from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.hub.through_datasets import DatasetsPiece
from shardmill.pipelines.sources.local_file import LocalFile
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError, JobLeftRunningError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.io.answers import cause_of
from shardmill.schemas.io.hub import hub_token_for

_CONSOLE = "https://console.cloud.google.com/dataflow/jobs"
_SEQUEL = "It writes the manifest itself, so this command need not wait for it"


class OnDataflow(OnPortableRunner):
    def __init__(self, config: DataConfig, output: OpenOutput) -> None:
        output.require_object_store()
        # Beam's --dry_run wants a value, unlike its other switches.
        pairs = itertools.zip_longest(config.beam_options, config.beam_options[1:], fillvalue="-")
        flags = [f"{flag}=True" if (flag, after[:1]) == ("--dry_run", "-") else flag for flag, after in pairs]
        super().__init__(config, output, flags)
        given = self._given
        for name in ("project", "region"):
            if not given.get(name):
                raise ConfigError(
                    f"Dataflow needs a {name}; add `-- --{name}=NAME`, or {name.upper()}=NAME to make"
                )
        if given.get("template_location"):
            raise ConfigError(
                "a build's job runs once, so it makes no template; leave out --template_location"
            )
        defaults = {
            "temp_location": f"{output.cache.location}/dataflow",
            # Dataflow refuses a second job of one name, and so a second build of one folder.
            "job_name": f"shardmill-{fingerprint_of(output.folder.location)[:12]}",
        }
        if not (defaults | given)["temp_location"].startswith("gs://"):
            raise ConfigError(
                "Dataflow needs a folder on GCS for itself; add `-- --temp_location=gs://BUCKET/tmp`"
            )
        self._defaults = [f"--{name}={value}" for name, value in defaults.items() if name not in given]
        self._extras.add("gcp")
        self.submits = not given.get("dry_run")
        self._pipeline(self._defaults)

    def check_source(self, source: TextSource) -> None:
        super().check_source(source)
        files = source.files if isinstance(source, FileSource) else ()
        for piece in files:
            file = piece.file
            is_loopback = self.submits and urlsplit(file.location).hostname in (
                "localhost",
                "127.0.0.1",
                "::1",
            )
            if isinstance(file, LocalFile) or is_loopback:
                raise ConfigError(f"{file.location} {CANNOT_SEE}; copy the corpus to gs://")
            if isinstance(piece, DatasetsPiece):
                raise ConfigError(
                    f"only `datasets` reads {file.location}, and workers lack it; use the DirectRunner"
                )
        # An image of the user's own may bring its credentials.
        has_own_image = bool(self._given.get("sdk_container_image"))
        if "s3" in self._extras and not has_own_image:
            raise ConfigError(
                "Dataflow's workers get none of your AWS settings, so they could not reach s3://. Use gs://, "
                "or an image that has its own credentials, with `-- --sdk_container_image=IMAGE`"
            )
        if files and not self._config.hub_token_secret and hub_token_for(files[0].file.location):
            if not has_own_image and _needs_login(files[0].file.location):
                raise ConfigError(
                    f"the Hub gives {files[0].file.location} only with a token, and Dataflow's workers do "
                    "not get yours. Put it in Secret Manager, and pass "
                    "--hub-token-secret projects/PROJECT/secrets/NAME/versions/latest"
                )
            note("Without --hub-token-secret, workers read the Hub anonymously, at lower rate limits")

    def announce(self, context: BuildContext, corpus: OpenCorpus) -> None:
        self._fleet(context, corpus)

    def run(self, context: BuildContext, corpus: OpenCorpus) -> None:
        fleet = self._fleet(context, corpus)
        job = self._submit(
            context, corpus, self._pipeline([*self._defaults, *fleet.flags]), fleet.first_cores
        )
        if self.submits:
            _wait(job, f"{_CONSOLE}/{self._given['region']}/{job.job_id()}?project={self._given['project']}")

    def _fleet(self, context: BuildContext, corpus: OpenCorpus) -> Fleet:
        fleet = size_fleet(context.settings, corpus.listing, self._given)
        note(fleet.describe())
        return fleet


def _needs_login(url: str) -> bool:
    try:
        return httpx2.head(url).status_code in (401, 403, 404)
    except httpx2.HTTPError:
        return False  # The workers will say what is wrong, if anything is.


def _wait(job: Any, address: str) -> None:
    note(f"The job is at {address}\n{_SEQUEL}.")
    try:
        state = _final_state(job)
    except DataflowRuntimeException as error:
        raise job_failed(f"the job at {address}", error) from error
    except (KeyboardInterrupt, Exception) as error:
        cause = f" ({cause_of(error)})" if isinstance(error, Exception) else ""
        raise JobLeftRunningError(
            f"stopped watching{cause}, but the job goes on at {address}\n{_SEQUEL}"
        ) from error
    if state != PipelineState.DONE:
        raise job_failed(f"the job at {address}", RuntimeError(f"its state is {state}"))


def _final_state(job: Any) -> str:
    """Beam fails an assertion if its polling ends first, as after 50 s of cancelling or of cleaning up."""
    while True:
        try:
            return str(job.wait_until_finish())
        except AssertionError:
            note(f"The job's state is {job.state}; waiting for its end")
