"""Locks on files, which end with the process that took them, even if it has forked.

The builder uses filelock, but the cache needs what filelock 4.7 lacks: a shared `flock`, so that a process
that only looks at a download's lock, or waits for it, is not taken by the others for the one that downloads.
Its `ReadWriteLock` is an SQLite database instead, and each download would need one.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from shardmill.schemas.io.locks import is_lock_refusal

_descriptors: set[int] = set()
_changing_descriptors = threading.RLock()


class NoLocksError(Exception):
    """The file system refuses `flock`."""


def locked(path: Path, wait: bool = True) -> contextlib.AbstractContextManager[int]:
    """Makes the file if need be, and gives its descriptor."""
    return _flock(path, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def is_locked(path: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError), _flock(path, os.O_RDONLY, fcntl.LOCK_SH | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False


def wait_until_unlocked(path: Path) -> None:
    """The lock that this takes for a moment is shared, so `is_locked` does not count it."""
    with contextlib.suppress(FileNotFoundError), _flock(path, os.O_RDONLY, fcntl.LOCK_SH):
        pass


@contextlib.contextmanager
def _flock(path: Path, flags: int, operation: int) -> Iterator[int]:
    with _changing_descriptors:
        descriptor = os.open(path, flags, 0o666)
        _descriptors.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except OSError as error:
            if is_lock_refusal(error):
                raise NoLocksError(error.strerror) from None
            raise
        try:
            yield descriptor
        finally:
            # Closing alone would leave the lock to a process that a C library has forked.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        with _changing_descriptors:
            _descriptors.discard(descriptor)
            os.close(descriptor)


def _disown_locks() -> None:
    """In a forked child. If its parent were killed, it would hold the locks of its parent's threads on."""
    try:
        for descriptor in _descriptors:
            with open(os.devnull) as nothing:  # The number stays taken, in case anything still closes it.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        _descriptors.clear()
    finally:
        _changing_descriptors.release()


os.register_at_fork(
    before=_changing_descriptors.acquire,
    after_in_parent=_changing_descriptors.release,
    after_in_child=_disown_locks,
)
