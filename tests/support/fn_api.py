"""A build on Beam's job service, with SDK workers in processes of their own, as on Dataflow.

`fn_api.py BIN WORKERS WORD…` runs `shardmill WORD…` that way. BIN is that of the workers' environment. Beam
opens unauthenticated ports on every interface, so `run` puts it all in a network namespace of its own.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from email import message_from_bytes
from pathlib import Path

JOB_PORT, POOL_PORT = 8099, 50_000

# What the entry point of Beam's container does: fetch the staged files, install them, and start the worker.
BOOT = """
import fcntl, os, subprocess, sys, tempfile
import grpc
from apache_beam.portability.api import (
    beam_artifact_api_pb2 as artifacts, beam_artifact_api_pb2_grpc as artifacts_grpc,
    beam_provision_api_pb2 as provision, beam_provision_api_pb2_grpc as provision_grpc,
    beam_runner_api_pb2 as runner,
)
from google.protobuf import json_format

given = dict(word[2:].split("=", 1) for word in sys.argv[1:])
own, channel = [("worker_id", given["id"])], grpc.insecure_channel(given["provision_endpoint"])
stub = provision_grpc.ProvisionServiceStub(channel)
info = stub.GetProvisionInfo(provision.GetProvisionInfoRequest(), metadata=own).info
stub = artifacts_grpc.ArtifactRetrievalServiceStub(channel)
with tempfile.TemporaryDirectory() as staged, open(__file__) as lock:
    for each in info.dependencies:
        name = runner.ArtifactStagingToRolePayload.FromString(each.role_payload).staged_name
        if name.endswith(".whl"):
            with open(wheel := f"{staged}/{name}", "wb") as file:
                for chunk in stub.GetArtifact(artifacts.GetArtifactRequest(artifact=each), metadata=own):
                    file.write(chunk.data)
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", wheel], check=True)
channel.close()
print("booted", given["id"], file=sys.stderr, flush=True)
os.environ |= {
    "WORKER_ID": given["id"],
    "PIPELINE_OPTIONS": json_format.MessageToJson(info.pipeline_options),
    "CONTROL_API_SERVICE_DESCRIPTOR": f'url: "{given["control_endpoint"]}"',
    "LOGGING_API_SERVICE_DESCRIPTOR": f'url: "{given["logging_endpoint"]}"',
}
os.execv(sys.executable, [sys.executable, "-m", "apache_beam.runners.worker.sdk_worker_main"])
"""

# Beam's job service has no option for the number of workers, and would use one.
JOB_SERVICE = """
import sys
from apache_beam.runners.portability import local_job_service_main
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

workers, run_stages = int(sys.argv.pop(1)), FnApiRunner.run_stages

def on_several(self, *arguments):
    self._num_workers = workers
    return run_stages(self, *arguments)

FnApiRunner.run_stages = on_several
local_job_service_main.run(sys.argv[1:])
"""


def make_environment(folder):
    """With what the staged wheel requires, since the namespace has no package index. Without shardmill."""
    from shardmill.pipelines.runners.wheel import build_wheel

    with zipfile.ZipFile(build_wheel(folder, {"worker"})) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        requirements = message_from_bytes(wheel.read(name)).get_all("Requires-Dist")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)
    return folder / "venv/bin"


def run(environment, workers, *words):
    # With a namespace of process ids too, no worker outlives the command.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*apart, sys.executable, __file__, environment, workers, *words]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def wait_for(port, process):
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    sys.exit(f"{process.args} ended")


def main(environment, workers, *words):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as home:
        boot, python = Path(home, "boot"), f"{environment}/python"
        boot.write_text(f"#!{python}{BOOT}")
        boot.chmod(0o755)
        bare = {"cwd": home, "env": {"PATH": environment, "HOME": home}, "stdout": sys.stderr}
        service = [python, "-c", JOB_SERVICE, workers, f"--port={JOB_PORT}"]
        pool = [python, "-m", "apache_beam.runners.worker.worker_pool_main", f"--service_port={POOL_PORT}"]
        started = {
            JOB_PORT: subprocess.Popen([*service, f"--staging_dir={home}/staged"], **bare),
            POOL_PORT: subprocess.Popen([*pool, f"--container_executable={boot}"], **bare),
        }
        for port, process in started.items():
            wait_for(port, process)
        options = [
            f"--job_endpoint=localhost:{JOB_PORT}",
            "--environment_type=EXTERNAL",
            f"--environment_config=localhost:{POOL_PORT}",
        ]
        command = [Path(sys.executable).with_name("shardmill"), *words, "--runner=PortableRunner", "--"]
        return subprocess.run([*command, *options], env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
