"""Folders in object stores, and an emulator of GCS on loopback."""

import socket
import subprocess
import sys
import time
import uuid

import fsspec

from seaweed import free_ports


class Folder:
    def __init__(self, storage, protocol):
        self._storage, self._root = storage, f"bucket/{uuid.uuid4().hex}"
        self.url = f"{protocol}://{self._root}"

    def put(self, path, data):
        self._storage.pipe_file(f"{self._root}/{path}", data)
        return f"{self.url}/{path}"

    def delete(self, path):
        self._storage.rm_file(f"{self._root}/{path}")

    def names(self, folder):
        self._storage.invalidate_cache()
        return [
            key.removeprefix(f"{self._root}/{folder}/")
            for key in self._storage.find(f"{self._root}/{folder}")
        ]

    def snapshot(self, folder):
        names = (name for name in self.names(folder) if name != "build.json")
        return {name: self._storage.cat_file(f"{self._root}/{folder}/{name}") for name in names}


class Gcs:
    def __init__(self, port):
        import gcsfs  # Not before conftest.py has set NO_GCE_CHECK, which google.auth reads on import.

        self._endpoint = f"http://127.0.0.1:{port}"
        self._storage = gcsfs.core.GCSFileSystem(token="anon", endpoint_url=self._endpoint)

    def use(self, patch):
        """Make it the store that builds find, in this process and in others."""
        patch.setenv("STORAGE_EMULATOR_HOST", self._endpoint)
        patch.setenv("FSSPEC_GS_TOKEN", "anon")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        return Folder(self._storage, "gs")


def serve_gcs(folder):
    (port,) = free_ports(1)
    options = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket", "--in-memory", "--quiet"]
    # It takes one request at a time, and by default turns away a sixth that waits.
    script = (
        "import runpy, socketserver; socketserver.TCPServer.request_queue_size = 512; "
        "runpy.run_module('gcp_storage_emulator', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "start", *options]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stderr=log) as server:
        try:
            wait_for_port(port, server)
            yield Gcs(port)
        finally:
            server.kill()


def wait_for_port(port, server):
    while True:
        assert server.poll() is None
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            time.sleep(0.1)
