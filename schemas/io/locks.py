"""Tell a file system that has no `flock`, as some NFS and Lustre mounts, from a lock that is taken."""

import errno

# The kernel's own ENOTSUPP, which network file systems let through. Python has no name for it.
_ENOTSUPP = 524
_REFUSALS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP)


def is_lock_refusal(error: OSError) -> bool:
    return error.errno in _REFUSALS
