"""Which rank this process is, settled as late as possible, since a process group may yet be started."""

import collections
import os
import sys
from typing import Any, NamedTuple

from shardmill.loader.order.options import whole_number
from shardmill.loader.order.state import State
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.hashing import fingerprint_of

# Each launcher's variables for a task's number and the number of tasks. A Slurm batch script has
# SLURM_NTASKS too, although it is one process.
_LAUNCHERS = (
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Ranks(NamedTuple):
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


ALONE = Ranks(0, 1)
_loaders_begun = collections.Counter[str]()


class LazyRanks:
    """The ranks that were given, or else the process group's, or else torchrun's variables."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._used: Ranks | None = None
        if rank is not None or world_size is not None:
            if world_size is None or (rank is None and world_size != 1):
                raise ConfigError("pass rank and world_size together, both from the data-parallel group")
            self._used = _checked(rank or 0, world_size)
        self._are_given = self._are_final = self._used is not None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask, and a spawned trainer has another."""
        used = self._used or _of_process_group()
        return self.__dict__ | {"_used": used, "_are_final": self._are_given}

    def known(self) -> Ranks | None:
        """What `settle` would give now, unless that is only the default. It settles nothing."""
        return self._used or _of_process_group() or _of_variables()

    def settle(self) -> Ranks:
        """Raises if a process group has since begun that says otherwise."""
        if self._are_final and self._used:
            return self._used
        group = _of_process_group()
        if group and self._used and group != self._used:
            raise ConfigError(
                f"the loader was already used as {self._used}, but the process group makes this {group}, so "
                "ranks would get the same rows; start the group before you iterate or use len(), rank, "
                "skip() or state_dict(), or pass rank= and world_size="
            )
        self._used, self._are_final = self.known() or _by_default(), group is not None
        return self._used


def require_one_order(state: State, ranks: Ranks) -> None:
    """Ranks with orders of their own, as from `seed + rank`, would repeat some rows and miss others.

    The first rank to get here leaves its order in the process group's store, so that none waits for another.
    """
    torch = sys.modules.get("torch.distributed")
    if (
        not (torch and torch.is_available() and torch.is_initialized())
        or ranks.world_size != torch.get_world_size()
    ):
        return
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    data = fingerprint_of(
        [[each.fingerprint for each in state.sources], state.split, ranks.world_size, attempt]
    )
    _loaders_begun[data] += 1
    ours = ", ".join(
        f"{name}={getattr(state, name)}" for name in ("seed", "shuffle", "buffer_size", "lanes", "run")
    )
    store = torch.distributed_c10d._get_default_store()
    theirs = store.compare_set(f"shardmill/{data}/{_loaders_begun[data]}", "", ours).decode()
    if theirs != ours:
        raise ConfigError(
            f"{ranks} reads in the order of {ours}, and another rank in that of {theirs}, so rows would come "
            "twice. Give every rank the same seed, batch_size and num_workers; the loader divides the rows"
        )


def launcher_task() -> tuple[str, Ranks] | None:
    """The launcher and this task's place, if there are several. They may be ranks, or runs of a sweep."""
    for name, *variables in _LAUNCHERS:
        task, tasks = (os.environ.get(variable, "") for variable in variables)
        if task.isdecimal() and tasks.isdecimal() and int(tasks) > max(1, int(task)):
            return "srun" if "SLURM_STEP_NUM_TASKS" in os.environ else name, Ranks(int(task), int(tasks))
    return None


def ranks_on_this_machine(world_size: int) -> tuple[int, int]:
    """The fewest and the most of `world_size` data-parallel ranks that its processes can be.

    Under tensor or pipeline parallelism several processes are one such rank.
    """
    processes = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    everyone = _of_process_group() or _of_variables()
    per_rank = max(1, everyone.world_size // world_size) if everyone else 1
    return min(world_size, -(-processes // per_rank)), min(world_size, processes)


def _of_process_group() -> Ranks | None:
    """A framework that has not been imported has no group, so this imports none."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return Ranks(torch.get_rank(), torch.get_world_size())
    if jax and getattr(jax.distributed, "is_initialized", bool)():  # Older versions cannot tell.
        return Ranks(jax.process_index(), jax.process_count())
    return None


def _of_variables() -> Ranks | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    return _checked(int(rank), int(world_size or 1)) if rank else None


def _by_default() -> Ranks:
    if (world_size := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
        raise ConfigError(
            f"WORLD_SIZE is {world_size} but RANK is not set, so every process would get the same rows; "
            "initialize torch.distributed first, or pass rank and world_size"
        )
    if found := launcher_task():
        launcher, (task, tasks) = found
        raise ConfigError(
            f"{launcher} started {tasks} tasks, but there is no process group, so all would get the same "
            "rows. If they train one model, start the group before using the loader, or pass "
            f"rank={task} and world_size={tasks} in this task. If they are separate runs, pass rank=0 and "
            "world_size=1"
        )
    return ALONE


def _checked(rank: int, world_size: int) -> Ranks:
    ranks = Ranks(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, but must be below world_size, which is {world_size}")
    return ranks
