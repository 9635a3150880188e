"""Let Hugging Face's libraries use their cache on a file system that has no locks.

They fail on ENOLCK and EOPNOTSUPP. On ENOSYS they take a file for a lock, and wait for ever for one that a
killed process of another machine left. Neither has a setting for it. Going without is safe: huggingface_hub
downloads under a unique name and renames, and we have `datasets` write no data.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from typing import Any

from shardmill.schemas.io.locks import is_lock_refusal

_flock = fcntl.flock


def _flock_if_possible(file: Any, operation: int, /) -> None:
    try:
        _flock(file, operation)
    except OSError as error:
        if not is_lock_refusal(error):
            raise


@contextlib.contextmanager
def optional_locks() -> Iterator[None]:
    """Meanwhile a refused `flock` passes for a success in this whole process, so use it only in workers."""
    fcntl.flock = _flock_if_possible
    try:
        yield
    finally:
        fcntl.flock = _flock
