"""The real DataflowRunner, up to submitting. Beyond that, Beam's local engine stands in for the service."""

import os
import re
import shlex
import socket
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.internal import pickler
from apache_beam.metrics import MetricsFilter
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner, DataflowRuntimeException
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from corpora import ROOT, jsonl, make_texts, run_cli, snapshot, write
from reference import BERT, T5
from shardmill.pipelines import SOURCE_REGISTRY, beam_stages, build_shards
from shardmill.pipelines.runners.dataflow_size import size_fleet
from shardmill.pipelines.runtime.code_version import code_fingerprint
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.formats.json_files import JsonLines
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING
from shardmill.pipelines.sources.remote.objects import ObjectFile
from shardmill.schemas import BuildError, ConfigError, DataConfig, TokenizerError
from shardmill.schemas.errors import JobLeftRunningError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.settings import Settings
from stages import force_merging

GUIDE = ROOT / "docs/guides/dataflow.md"
CLOUD = ["--project=my-project", "--region=us-central1", "--no_auth"]
SECRET = "projects/my-project/secrets/hub/versions/latest"


def launch(flags=(*CLOUD, "--dry_run=True"), **settings):
    defaults = {"output_dir": "gs://bucket/data/out", "tokenizer_path": "bytes", "max_seq_len": 64}
    return build_shards(DataConfig(runner="DataflowRunner", beam_options=list(flags), **defaults | settings))


@pytest.fixture
def no_sockets(monkeypatch):
    attempts = []

    def refuse(*args, **options):
        attempts.append(args)
        raise OSError("sockets are blocked")

    for owner, name in ((socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, refuse)
    yield
    assert attempts == []


@pytest.fixture
def on_cloud(monkeypatch):
    """The settings for a corpus that is said to be on GCS, and is never read."""
    file = ObjectFile("a.jsonl.gz", "gs://bucket/a.jsonl.gz", 1000, "1", DEFAULT_FETCHING)
    source = FileSource([JsonLines(file, Reading())], Reading())
    monkeypatch.setattr("shardmill.pipelines.build.build_text_source", lambda config: source)
    return {"data_files": file.location}


@pytest.mark.integration
def test_dataflow_accepts_the_job_for_100_000_files(no_sockets, monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO", "shardmill")
    names = [f"{fingerprint_of(number)}.jsonl.gz" for number in range(100_000)]
    files = [ObjectFile(name, f"gs://bucket/{name}", 300_000_000, name, DEFAULT_FETCHING) for name in names]
    source = FileSource([JsonLines(file, Reading()) for file in files], Reading())
    monkeypatch.setitem(SOURCE_REGISTRY, "many", lambda config: source)
    monkeypatch.setenv("HF_TOKEN", "hf_thetokenitself")
    jobs, staged, run_pipeline = [], {}, DataflowRunner.run_pipeline

    def watched(self, pipeline, options):
        result = run_pipeline(self, pipeline, options)
        jobs.append(result.job)
        for environment in result.job.proto_pipeline.components.environments.values():
            for artifact in environment.dependencies:
                name = beam_runner_api_pb2.ArtifactStagingToRolePayload.FromString(
                    artifact.role_payload
                ).staged_name
                with open(
                    beam_runner_api_pb2.ArtifactFilePayload.FromString(artifact.type_payload).path, "rb"
                ) as file:
                    staged[name] = file.read()
        return result

    monkeypatch.setattr(DataflowRunner, "run_pipeline", watched)
    flags = [*CLOUD, "--dry_run", "--max_num_workers=77"]
    assert launch(flags, data_source="many", val_size=9, hub_token_secret=SECRET).is_dry_run
    (job,) = jobs
    options, graph = job.options.get_all_options(), job.proto_pipeline
    assert (options["max_num_workers"], options["save_main_session"]) == (77, False)
    assert options["temp_location"].startswith("gs://bucket/data/.shardmill-cache/dataflow/")
    assert graph.ByteSize() + len(job.json()) + len(str(options)) < 10**6

    assert (options["num_workers"], options["dataflow_service_options"]) == (77, ["min_num_workers=77"])
    assert "Dataflow gets 77 to 77 workers of 1 vCPU" in caplog.text

    steps = {step.unique_name: step for step in graph.components.transforms.values()}
    for stage in ("Tokenize", "Hold out", "Count", "Merge/merge 1", "Merge/merge 2", "Write", "Commit"):
        spread, run = (
            next(
                step
                for name, step in steps.items()
                if re.fullmatch(f"BuildShards/{stage}/(.*/)?{last}", name)
            )
            for last in ("Spread", "Run")
        )
        assert spread.spec.urn == "beam:transform:reshuffle:v1"
        assert list(run.inputs.values()) == list(spread.outputs.values())

    # Functions travel compressed, so the secret is looked for in what they unpack to.
    payloads = (step.spec.payload for step in steps.values() if step.spec.urn == "beam:transform:pardo:v1")
    functions = [beam_runner_api_pb2.ParDoPayload.FromString(each).do_fn.payload for each in payloads]
    unpacked = b"".join(
        pickler.cloudpickle_pickler.cloudpickle.dumps(pickler.loads(each)) for each in functions if each
    )
    everything = b"".join([unpacked, graph.SerializeToString(), str(options).encode(), *staged.values()])
    assert SECRET.encode() in everything
    assert b"thetokenitself" not in everything

    (name,) = staged["extra_packages.txt"].decode().split()
    wheel = write(tmp_path / name, staged[name])
    about = zipfile.ZipFile(wheel).read(f"{name.partition('-py3')[0]}.dist-info/METADATA").decode()
    assert all(f"Requires-Dist: {each}" in about for each in ("gigatoken", "tokenizers", "gcsfs", "isal"))
    assert f"=={beam.__version__}" in about
    assert not any(each in about for each in ("transformers", "datasets", "torch", "extra"))
    target = tmp_path / "installed"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "-t", target, wheel],
        check=True,
    )
    script = (
        "from shardmill.pipelines.runtime import code_version as c; print(c.__file__, c.code_fingerprint())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(target)}, text=True
    )
    assert printed.split() == [
        str(target / "shardmill/pipelines/runtime/code_version.py"),
        code_fingerprint(),
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"output_dir": "out/here"}, "--out .* is on this machine"),
        ({"cache_dir": "cache"}, "--cache-dir .* is on this machine"),
        ({}, r"\.py is on this machine"),
        ({"flags": CLOUD[:1]}, "needs a region"),
        ({"flags": CLOUD[1:]}, "needs a project"),
        ({"flags": [*CLOUD, "--dry_run=True", "--project=No Such"]}, "Invalid Project ID"),
        ({"flags": [*CLOUD, "--temp_location=/tmp"]}, "folder on GCS"),
        ({"flags": [*CLOUD, "--s3_secret_access_key=hidden"]}, "would log and store"),
        ({"output_dir": "s3://bucket/out"}, "--temp_location"),
        ({"hub_token_secret": "hf_hidden"}, "never the token"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(no_sockets, settings, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        launch(data_source="demo", **settings)
    assert "hidden" not in str(error.value)


@pytest.mark.integration
def test_dataflow_accepts_the_guides_command(hub):
    """As make expands it. The corpus is listed from the stand-in, and nothing is submitted."""
    (command,) = re.findall(r"```sh\n(make shards DATASET.*?)\n```", GUIDE.read_text(), re.S)
    *words, beam_options = shlex.split(command.replace("\\\n", ""))
    rehearsal = [f"{beam_options} --dry_run --no_auth", "TOKENIZER=bytes"]
    done = subprocess.run([*words, *rehearsal], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Beam has checked and packaged the job" in done.stdout


@pytest.mark.integration
@pytest.mark.parametrize(
    ("tokenizer", "has_fast_python", "major"), [(BERT, True, 0), (T5, True, 1), (T5, False, 0)]
)
def test_the_workers_get_the_engines_that_are_exact(
    monkeypatch, on_cloud, fast_python, tokenizer, has_fast_python, major
):
    monkeypatch.setenv("SHARDMILL_FAST_PYTHON", fast_python if has_fast_python else "")
    about = []

    def read_wheel(self, pipeline, options):
        with zipfile.ZipFile(options.get_all_options()["extra_packages"][0]) as wheel:
            about.extend(wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA"))

    monkeypatch.setattr(DataflowRunner, "run_pipeline", read_wheel)
    launch(**on_cloud, tokenizer_path=tokenizer, eos=False)
    assert re.search(rf"Requires-Dist: tokenizers.*=={major}\.", about[0])


@pytest.mark.integration
def test_a_worker_python_that_gets_bert_wrong_is_refused(on_cloud, fast_python):
    with pytest.raises(TokenizerError, match="Leave out --worker-python"):
        launch(**on_cloud, tokenizer_path=BERT, eos=False, worker_python=fast_python)


def test_s3_needs_an_image_with_credentials(no_sockets, on_cloud):
    flags = [*CLOUD, "--dry_run", "--temp_location=gs://bucket/tmp"]
    with pytest.raises(ConfigError, match=r"could not reach s3://.*--sdk_container_image"):
        launch(flags, output_dir="s3://bucket/data/out", **on_cloud)
    assert launch([*flags, "--sdk_container_image=own"], output_dir="s3://bucket/data/out", **on_cloud)


@pytest.mark.integration
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_dataset_that_needs_a_login_needs_the_secret(hub, monkeypatch, is_gated):
    monkeypatch.setenv("HF_TOKEN", "hf_token")
    hub.repos["lab/web"] = {"train.jsonl": jsonl(make_texts(5))}
    if is_gated:
        hub.fault = lambda request: (
            None if request.host == "cdn" or request.headers["Authorization"] else (401, {})
        )
    words = ["build", "lab/web", "--out=gs://bucket/data/out", "--tokenizer=bytes", "--runner=DataflowRunner"]
    done = run_cli(*words, "--", *CLOUD, "--dry_run")
    assert (bool(done.returncode), "only with a token" in done.stderr) == (is_gated, is_gated), done.stderr
    if is_gated:
        assert run_cli(*words, f"--hub-token-secret={SECRET}", "--", *CLOUD, "--dry_run").returncode == 0


def test_a_signed_url_is_not_stored_with_a_job(site):
    with pytest.raises(ConfigError, match="may be a secret"):
        launch(data_files=site.put("a.txt", b"a") + "?signature=1")


@pytest.mark.parametrize(
    ("size", "tasks", "limit", "given", "flags"),
    [
        (10**6, 1, None, {}, (1, 4, 1)),
        (330 * 10**9, 30, None, {}, (30, 120, 30)),
        (330 * 10**9, 1024, None, {"machine_type": "n2-standard-8"}, (5, 17, 5)),
        (50 * 10**12, 200_000, None, {"machine_type": "custom-16-65536"}, (16, 64, 16)),
        (50 * 10**12, 200_000, 10**10, {}, (4, 16, 4)),
        (None, 100, None, {}, (10, 40, 10)),
        (50 * 10**12, 200_000, None, {"max_num_workers": 9}, (9, None, 9)),
        (10**6, 1, None, {"num_workers": 50}, (None, 50, 50)),
        (10**6, 1, None, {"experiments": ["min_num_workers=7"]}, (7, 7, None)),
        (10**6, 1, None, {"autoscaling_algorithm": "NONE"}, (1, 4, None)),
    ],
)
def test_the_workers_follow_the_corpus_and_the_users_options_win(size, tasks, limit, given, flags):
    fleet = size_fleet(Settings(max_tokens=limit), Listing(iter(()), size, "", [], most_tasks=tasks), given)
    names = ("num_workers", "max_num_workers", "dataflow_service_options=min_num_workers")
    assert fleet.flags == [f"--{name}={value}" for name, value in zip(names, flags, strict=True) if value]


@pytest.fixture
def service(on_gcs, monkeypatch):
    """Runs a submitted graph when it is waited for. With an `error`, the waiting raises that instead."""
    service = SimpleNamespace(jobs=[], error=None)

    def submit(self, pipeline, options):
        graph = pipeline.to_runner_api(
            default_environment=beam.transforms.environments.EmbeddedPythonEnvironment()
        )
        job = SimpleNamespace(job_id=lambda: f"job-{len(service.jobs)}")

        def run():
            if service.error:
                raise service.error
            job.result = FnApiRunner().run_via_runner_api(
                graph, beam.options.pipeline_options.PipelineOptions([])
            )
            return job.result.state

        job.wait_until_finish = run
        service.jobs.append(job)
        return job

    monkeypatch.setattr(DataflowRunner, "run_pipeline", submit)
    monkeypatch.setattr(
        "apache_beam.io.gcp.gcsio.GCS_INSTALLED", False
    )  # Or Beam asks Google about the bucket.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(beam_stages, "_THIS_PROCESS", "a worker")
    monkeypatch.setattr(beam_stages.GcpSecret, "get_secret_bytes", lambda self: b"hf_token\n")
    monkeypatch.setattr(beam_stages, "_fetched_secrets", set())
    return service


@pytest.fixture
def cloud_corpus(on_gcs, tmp_path):
    for number in range(5):
        data = jsonl(make_texts(30, number))
        on_gcs.put(f"in/{number}.jsonl", data)
        write(tmp_path / f"in/{number}.jsonl", data)
    return {"data_files": f"{on_gcs.url}/in", "output_dir": f"{on_gcs.url}/out", "flags": CLOUD}


@pytest.mark.integration
def test_the_job_commits_without_its_launcher(
    service, cloud_corpus, on_gcs, stages, tmp_path, out, monkeypatch
):
    manifest = stages.run(tmp_path / "in", out, val_size=7).manifest
    force_merging(monkeypatch, 3)
    service.error = KeyboardInterrupt
    with pytest.raises(JobLeftRunningError, match=r"dataflow/jobs/us-central1/job-1\?project=my-project"):
        launch(**cloud_corpus, val_size=7, hub_token_secret=SECRET)
    service.error = None
    (job,) = service.jobs
    job.wait_until_finish()
    assert on_gcs.snapshot("out") == snapshot(out)
    assert (os.environ["HF_TOKEN"], os.environ["RAYON_NUM_THREADS"]) == ("hf_token", "1")

    def counter(name):
        return sum(
            each.result for each in job.result.metrics().query(MetricsFilter().with_name(name))["counters"]
        )

    assert (counter("documents"), counter("tokens")) == (150, manifest.counts.tokens)
    assert counter("rows") == sum(split.rows for split in manifest.splits.values())
    assert launch(**cloud_corpus, val_size=7).already_built


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("CANCELLED, Error:\nNone", "State: CANCELLED\n"),
        (
            "FAILED, Error:\nTraceback\nshardmill.schemas.errors.SourceError: a, line 7\nmend it",
            "finish: a, line 7\nmend",
        ),
    ],
)
@pytest.mark.integration
def test_a_failed_job_is_reported_with_its_cause(service, cloud_corpus, on_gcs, ending, cause):
    service.error = DataflowRuntimeException(f"Dataflow pipeline failed. State: {ending}", None)
    with pytest.raises(BuildError, match=cause):
        launch(**cloud_corpus)
    assert on_gcs.names("out") == []


@pytest.mark.integration
def test_a_limit_takes_one_job_too(service, cloud_corpus, on_gcs, stages, tmp_path, out):
    stages.run(tmp_path / "in", out, max_samples=70)
    launch(**cloud_corpus, max_samples=70)
    assert len(service.jobs) == 1
    assert on_gcs.snapshot("out") == snapshot(out)
