"""The worker processes of a build on one machine.

Beam's own process mode opens ports on every interface and hangs when a worker dies, and its threads
share one GIL. So Beam runs in one thread, and hands each task to a process of this pool over a socket pair.
`multiprocessing` would import the user's script again in each worker, and leave workers behind a
killed launcher.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any, Self, TypeVar, cast

import cloudpickle

from shardmill.pipelines.runtime.events import emit
from shardmill.schemas.errors import BuildError

T = TypeVar("T")

# The pool already has a process for each core.
ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false"} | dict.fromkeys(
    ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)


# Tokenizers look words up in tables of tens of megabytes, which is faster in huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Or a transform that calls `hash`, or loops over a set, would give another result in each process.
_SAME_HASHES = {"PYTHONHASHSEED": "0"}


def tokenizer_threads() -> int:
    """How many the engines of this process may use."""
    is_parallel = os.environ.get("TOKENIZERS_PARALLELISM") == "true"
    count = os.environ.get("RAYON_NUM_THREADS", "")
    return max(1, int(count)) if is_parallel and count.isdecimal() else 1


def _environment(threads: int) -> dict[str, str]:
    parallel = {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": str(threads)} if threads > 1 else {}
    return _HUGE_PAGES | dict(os.environ) | _SAME_HASHES | ONE_THREAD | parallel


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _death(pid: int, status: int) -> BuildError:
    if status == -signal.SIGKILL:
        return BuildError(
            f"worker {pid} was killed (SIGKILL), most likely because the machine ran out of memory; "
            "try fewer --workers or a smaller --shard-size"
        )
    cause = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return BuildError(
        f"worker {pid} died ({cause}). Unless something else stopped it, a native library crashed or ran "
        "out of memory; try --engine tokenizers or fewer --workers"
    )


class _Worker:
    def __init__(self, python: str | None, threads: int, on_death: Callable[[BaseException], None]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    python or sys.executable,
                    "-P",
                    "-m",
                    "shardmill.pipelines.runtime.worker",
                    str(theirs.fileno()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results, whatever a library prints.
                env=_environment(threads),
                process_group=0,  # Ctrl-C is for the launcher, which then ends its workers.
            )
        self._connection.send(None if python else sys.path)
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._listening = threading.Thread(target=self._listen, args=(on_death,), daemon=True)
        self._listening.start()

    def _listen(self, on_death: Callable[[BaseException], None]) -> None:
        """Listens between calls too, so that an idle worker's death is seen at once."""
        try:
            while True:
                try:
                    kind, value = self._connection.recv()
                except (EOFError, OSError):
                    raise _death(self._process.pid, self._process.wait()) from None
                if kind == "event":
                    emit(value)
                else:
                    self._replies.put((kind, value))
        except BaseException as error:  # Whatever ends this thread, its caller must not wait for ever.
            on_death(error)
            self._process.wait()
            self._replies.put(("error", error))

    def call(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        with contextlib.suppress(OSError):  # `_listen` reports a death, with its cause.
            self._connection.send_bytes(cloudpickle.dumps((function, args)))
        kind, value = self._replies.get()
        if kind == "error":
            raise value
        return cast(T, value)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._listening.join()
        self._connection.close()


class Pool:
    """Up to `size` processes, started as needed. The first failure ends them all and is kept.

    `python` is the interpreter of another environment, whose libraries the processes then use.
    """

    def __init__(self, size: int, python: str | None = None) -> None:
        self.failure: BaseException | None = None
        self.threads = 1
        """For the tokenizer of each process that starts from now on."""
        self._python = python
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        self._threads = ThreadPoolExecutor(size)  # Each waits on a process of its own.
        self._own = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.fail(BuildError("the build was stopped"))
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """`function(*args)` in the next worker that is free."""
        return self._threads.submit(self._call, function, args)

    def _call(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        """A failure is kept as it was, before Beam rewords it."""
        try:
            return self._own_worker().call(function, args)
        except Exception as error:
            self.fail(error)
            if self.failure is not error:  # This one only follows from that.
                raise self.failure or error from None
            raise

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
            for worker in self._workers:
                worker.kill()

    def _own_worker(self) -> _Worker:
        with self._lock:
            if self.failure:
                raise BuildError("the build was stopped")
            if not hasattr(self._own, "worker"):
                self._own.worker = _Worker(self._python, self.threads, self.fail)
                self._workers.append(self._own.worker)
        worker: _Worker = self._own.worker
        return worker


def run_in_subprocess(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` in a process that ends with it."""
    with Pool(1) as pool:
        return pool.submit(function, *args).result()
