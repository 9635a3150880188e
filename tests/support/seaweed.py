"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest
import s3fs

from corpora import snapshot

_PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]


class S3:
    def __init__(self, port, metrics_port):
        self.options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
        self._metrics = f"http://127.0.0.1:{metrics_port}/metrics"
        self.storage = s3fs.S3FileSystem(**self.options)

    def use(self, patch):
        """Make it the store that builds find in their environment."""
        environment = {
            "AWS_ENDPOINT_URL": self.options["endpoint_url"],
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        for name, value in environment.items():
            patch.setenv(name, value)

    def upload(self, dataset):
        for path, data in snapshot(dataset).items():
            self.storage.pipe_file(f"bucket/{dataset.parent.name}/{path}", data)
        return f"s3://bucket/{dataset.parent.name}"

    def downloads(self):
        """By the server's own count."""
        with urllib.request.urlopen(self._metrics) as response:
            counts = re.findall(
                r's3_request_total\{[^}]*code="20[06]",type="GET"\} (\d+)', response.read().decode()
            )
        return sum(map(int, counts))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def serve(folder):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS's `weed` is not on PATH")
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [*_PORTS, *(f"{name}.grpc" for name in _PORTS), "metricsPort"]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "metricsIp": "127.0.0.1",
        "s3.port.iceberg": 0,
    }
    flags |= {"dir": folder, "s3.config": folder / "s3.json", "master.telemetry": "false", "volume.max": 0}
    flags |= {"master.volumeSizeLimitMB": 64, "master.raftHashicorp": "true"}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            while True:
                assert server.poll() is None, (folder / "log").read_text()
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.2)
            client = S3(ports["s3.port"], ports["metricsPort"])
            client.storage.mkdir("bucket")
            yield client
        finally:
            server.kill()
