"""The other end of `pool.py`: a process that runs pickled calls until its launcher goes away."""

import gc
import os
import pickle
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from shardmill.pipelines.runtime import events


def _receive(launcher: Connection, calls: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            calls.put(launcher.recv_bytes())
    finally:
        # The launcher is gone, perhaps by SIGKILL. Nobody wants the running task's result.
        os._exit(0)


def _portable(error: BaseException) -> Exception:
    """`error` with its traceback, in a form that survives the way to the launcher."""
    trace = "In the worker:\n" + "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    portable = copy if isinstance(copy, Exception) else RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(trace)
    return portable


def serve(launcher: Connection) -> None:
    gc.set_threshold(100_000)  # Imports make many objects and no garbage.
    sys.path[:] = launcher.recv() or sys.path
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(launcher, calls), daemon=True).start()
    sending = threading.Lock()  # Threads that fetch ahead send events too.

    def send(kind: str, value: object) -> None:
        with sending:
            launcher.send((kind, value))

    events.listeners.append(lambda event: send("event", event))
    while True:
        try:
            function, args = pickle.loads(calls.get())
            send("result", function(*args))
        except BaseException as error:  # A panic in a Rust library is no Exception.
            send("error", _portable(error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
