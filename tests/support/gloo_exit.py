"""Import this in a rank's script, so that it exits only once gloo's threads are idle.

After a collective, such a thread takes the GIL to free its tensors. If Python is shutting down by then, the
process aborts. `destroy_process_group` does not end the threads while a model still holds the group.
"""

import atexit
import contextlib
import time
from pathlib import Path


def _is_busy(thread):
    """Reading lets go of the GIL, so a thread that waited for it does not show as sleeping."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has ended.
        name, _, fields = (thread / "stat").read_text().rpartition(")")
        return "gloo_runloop" in name and fields.split()[0] != "S"
    return False


@atexit.register
def _wait_for_gloo():
    while any(map(_is_busy, Path("/proc/self/task").iterdir())):
        time.sleep(0.01)
