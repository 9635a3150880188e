"""Workers that are forked from a process which has connections, threads and locks of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from batches import steps
from corpora import ROOT, snapshot
from shardmill.loader import ShardDataset, ShardLoader
from stand_in import StandIn, make_certificate


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(40, 4)


def run(code, *arguments, **variables):
    """What it prints last, as JSON. A hang fails the test, and leaves no process behind."""
    command, environment = [sys.executable, "-c", code, *map(str, arguments)], os.environ | variables
    with subprocess.Popen(
        command, cwd=ROOT / "tests/support", env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            return json.loads(job.communicate(timeout=100)[0].splitlines()[-1])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


_OVER_TLS = """
import json, sys, tempfile
from torch.utils.data import DataLoader
from batches import steps
from shardmill.loader import ShardDataset, ShardLoader

_, endpoint, folder = sys.argv
results = []
for url in ("gs://bucket/data", "gcs://bucket/data", f"{endpoint}/bucket/data"):
    def options():
        storage = {"token": "anon", "endpoint_url": endpoint}
        return {"cache_dir": tempfile.mkdtemp(dir=folder), "storage_options": storage}

    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = steps(ShardLoader(url, 4, **forked, **options()))
    results.append([loader, steps(DataLoader(ShardDataset(url, **options()), 4, **forked))])
print(json.dumps(results))
"""


@pytest.mark.integration
def test_forked_workers_read_from_gcs_and_a_plain_host_over_tls(dataset, tmp_path):
    """Only over TLS does gcsfs use gRPC, with the host and port of `endpoint_url`."""
    certificate = str(make_certificate(tmp_path / "certificate.pem"))
    with contextlib.closing(StandIn(certificate)) as site:
        site.files |= {f"/bucket/data/{path}": data for path, data in snapshot(dataset).items()}
        trust = {"SSL_CERT_FILE": certificate, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": certificate}
        results = run(_OVER_TLS, site.cdn, tmp_path, **trust)
    assert results == [[steps(ShardLoader(dataset, 4)), steps(DataLoader(ShardDataset(dataset), 4))]] * 3


_KILLED_PARENT = """
import os, pathlib, signal, sys, threading, time
from shardmill.loader import ShardReader

_, url, folder = sys.argv
stalling = ShardReader(url, cache_dir=folder, storage_options={"headers": {"Stall": "yes"}})
threading.Thread(target=stalling.__getitem__, args=(0,)).start()
while not any(path.stat().st_size for path in pathlib.Path(folder).glob("shards/*.*")):
    time.sleep(0.01)
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
print(ShardReader(url, cache_dir=folder)[0]["doc_ids"].tolist(), flush=True)
os._exit(0)
"""


def test_a_process_forked_in_mid_download_does_not_keep_its_killed_parents_lock(site, make_dataset, tmp_path):
    site.files |= {f"/{path}": data for path, data in snapshot(make_dataset(600, 1)).items()}
    site.fault = lambda request: "stall" if request.headers["Stall"] and "/train/" in request.path else None
    assert run(_KILLED_PARENT, site.cdn, tmp_path) == [0]
