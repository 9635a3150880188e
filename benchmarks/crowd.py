"""Start many `ShardStream` processes at once, against one HTTP server that answers 429 above a set rate.

    python benchmarks/crowd.py [--processes 256] [--rate 50] [--caches 1 32] [--retry-after yes no]

Each reads its part of an epoch. Those that share a cache stand for the ranks of one machine.
The exit status is 1 unless all finish, and every row comes once and intact.
"""

import argparse
import collections
import itertools
import json
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

# Imported before the forks, so that the processes share their memory.
import shardmill.loader.store.remote  # noqa: F401
from shardmill.loader import ShardReader, ShardStream

BURST_SECONDS = 0.2
GATHERING_SECONDS = 45  # less than the loader waits for an answer
PATIENCE_SECONDS = 600


class Result(NamedTuple):
    caches: int
    retry_after: bool
    seconds: float
    requests: int
    throttled: int
    fetches_per_shard: float
    most_fetches_of_a_shard: int
    fetches_of_tail: int
    failed_processes: int
    each_row_once: bool


class Server(ThreadingHTTPServer):
    """Serves `folder`. A token bucket admits `rate` requests a second.

    The first `crowd` requests are held until all have come. Few cores would otherwise spread them out, and
    keep them below the rate.
    """

    request_queue_size = 4096

    def __init__(self, folder: Path, rate: float, retry_after: bool, crowd: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.retry_after = folder, retry_after
        self.served: collections.Counter[str] = collections.Counter()
        self.throttled = 0
        self._rate, self._tokens, self._filled, self._lock = rate, 0.0, 0.0, threading.Lock()
        self._missing, self._all_came = crowd, threading.Event()

    def admits(self, path: str) -> bool:
        with self._lock:
            self._missing -= 1
            if not self._missing:
                self._all_came.set()
        self._all_came.wait(GATHERING_SECONDS)
        with self._lock:
            now = time.monotonic()
            most = max(1, BURST_SECONDS * self._rate)
            self._tokens, self._filled = min(most, self._tokens + (now - self._filled) * self._rate), now
            if self._tokens < 1:
                self.throttled += 1
                return False
            self._tokens -= 1
            self.served[path.lstrip("/")] += 1
            return True


class Handler(SimpleHTTPRequestHandler):
    server: Server

    def __init__(self, request: Any, address: Any, server: Server) -> None:
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        if self.server.admits(self.path):
            return super().do_GET()
        self.send_response(429)
        if self.server.retry_after:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0")
        return self.end_headers()


def read_epoch(url: str, rank: int, world_size: int, cache: Path, start: Barrier, out: Path) -> None:
    """Writes the number and the hash of each row that it gets."""
    logging.getLogger("shardmill").setLevel(logging.ERROR)
    start.wait()
    ranks = {"rank": rank, "world_size": world_size}
    stream = ShardStream(url, 2, drop_last=False, with_ids=True, cache_dir=cache, **ranks)
    rows = [
        (int(number), hash_of(ids))
        for batch in stream
        for number, ids, mask in zip(
            batch["row_ids"], batch["input_ids"], batch["attention_mask"], strict=True
        )
        if mask.any()
    ]
    out.write_text(json.dumps(rows))


def hash_of(ids: Any) -> str:
    return xxhash.xxh64_hexdigest(ids.astype("int64").tobytes())


def measure(data: Path, processes: int, rate: float, caches: int, retry_after: bool) -> Result:
    reader, fork = ShardReader(data), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch, Server(data, rate, retry_after, processes) as server:
        url, folder = f"http://127.0.0.1:{server.server_port}", Path(scratch)
        start = fork.Barrier(processes + 1)
        ranks = []
        for rank in range(processes):
            cache, out = folder / f"cache{rank * caches // processes}", folder / f"{rank}.json"
            ranks.append(
                fork.Process(target=read_epoch, args=(url, rank, processes, cache, start, out), daemon=True)
            )
            ranks[-1].start()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start.wait()
        began = time.monotonic()
        for process in ranks:
            process.join(max(0, began + PATIENCE_SECONDS - time.monotonic()))
            process.kill()
            process.join()
        seconds = time.monotonic() - began
        server.shutdown()
        rows = sorted(tuple(row) for path in folder.glob("*.json") for row in json.loads(path.read_text()))

    fetches = [server.served[file.path] for file in reader.split.files]
    of_shards = fetches[: reader.split.num_shards]
    return Result(
        caches=caches,
        retry_after=retry_after,
        seconds=round(seconds, 1),
        requests=server.served.total() + server.throttled,
        throttled=server.throttled,
        fetches_per_shard=round(sum(of_shards) / len(of_shards), 3),
        most_fetches_of_a_shard=max(of_shards),
        fetches_of_tail=sum(fetches) - sum(of_shards),
        failed_processes=sum(process.exitcode != 0 for process in ranks),
        each_row_once=rows == [(row, hash_of(reader[row]["input_ids"])) for row in range(len(reader))],
    )


def build_dataset(folder: Path, shards: int) -> Path:
    """Shards of 64 rows of 2,048 tokens, and a tail."""
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(
            json.dumps({"text": f"{row} ".ljust(2047, "x")}) + "\n" for row in range(shards * 64 + 5)
        )
    command = [Path(sys.executable).with_name("shardmill"), "build", file.name, "--out", folder / "data"]
    subprocess.run(
        [*command, "--tokenizer", "bytes", "--num-shards", str(shards)], check=True, stdout=sys.stderr
    )
    return folder / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--processes", type=int, default=256)
    parser.add_argument("--rate", type=float, default=50, help="requests a second that the server admits")
    parser.add_argument("--caches", type=int, nargs="+", default=[1, 32], help="a run for each number")
    parser.add_argument("--retry-after", nargs="+", choices=["yes", "no"], default=["yes", "no"])
    parser.add_argument(
        "--data", type=Path, help="a dataset; by default one of two shards a process is built"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON object a line, and not a table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, is_right = args.data or build_dataset(Path(scratch), 2 * args.processes), True
        if not args.json:
            print("|", " | ".join(name.replace("_", " ") for name in Result._fields), "|")
            print("|---" * len(Result._fields) + "|", flush=True)
        for caches, retry_after in itertools.product(args.caches, args.retry_after):
            result = measure(data, args.processes, args.rate, caches, retry_after == "yes")
            row = f"| {' | '.join(map(str, result))} |"
            print(json.dumps(result._asdict()) if args.json else row, flush=True)
            is_right &= result.each_row_once and not result.failed_processes
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
