"""`stages.py build …`: the command itself, and then the seconds of each stage, as a line of JSON."""

import json
import time

import psutil

from shardmill.pipelines.cli.app import main
from shardmill.pipelines.runtime import events

WRITE = "Count, Plan and Write"
STAGES = ("start-up", "Tokenize", WRITE, "Commit")

if __name__ == "__main__":
    times: dict[type, list[float]] = {}
    launcher: list[tuple[float, float]] = []

    def listen(event: events.Event) -> None:
        times.setdefault(type(event), []).append(time.time())
        if isinstance(event, events.Read):
            launcher.append((time.time(), time.process_time()))

    events.listeners.append(listen)
    # The system gives a process's start only to the second, but its age exactly.
    started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    started += psutil.Process().create_time() - psutil.boot_time()
    try:
        main()
    finally:
        ends = [times[events.Read][0], times[events.Read][-1], times[events.Wrote][-1], time.time()]
        seconds = (end - start for start, end in zip([started, *ends], ends, strict=False))
        # By the second half of Tokenize, Beam has been imported.
        (start, used), (end, all_used) = launcher[len(launcher) // 2], launcher[-1]
        busy = {"launcher": all_used - used, "second half": end - start}
        print(json.dumps(dict(zip(STAGES, seconds, strict=True)) | busy))
