"""What a stage is made of, and what surrounds each of its tasks on any runner.

A stage is given the *state* that the one before it left, such as a `Corpus` or a `Plan`, and leaves the next.
A state is small: tokens travel through storage. Any function of a stage may run twice, even at once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.parts.merging import forget_rounds
from shardmill.pipelines.parts.part_file import DamagedPartError

Task = TypeVar("Task")
Result = TypeVar("Result")
Work = Callable[[BuildContext, Task], Result]


class Total(Protocol):
    """A result that adds up in any order. Made with no arguments, it is zero."""

    def add(self, other: Self) -> None: ...


@dataclass(frozen=True)
class Round:
    """Tasks that run in parallel. Each function's first argument is the context."""

    list_tasks: Callable[[BuildContext, Any], Iterable[Any]]
    """From the state."""
    work: Work[Any, Any]
    join: Callable[[BuildContext, Any, Any], Any]
    """From the state and the tasks' results, in no order, to the next state."""
    total: type[Total] | None = None
    """If it is given, `join` gets the sum of the results."""
    repeats: Callable[[BuildContext], int] | None = None
    """If it is given, the round repeats while it has tasks. A Beam graph cannot loop, so it has this many."""


Action = Round | Callable[[BuildContext, Any], Any]
"""A plain function runs once, from one state to the next."""


@dataclass(frozen=True)
class Stage:
    name: str
    actions: Sequence[Action]
    when: Callable[[BuildContext], object] = lambda context: True


def run_task(work: Work[Task, Result], context: BuildContext, task: Task) -> Result:
    context.workspace.require_ticket()
    try:
        return work(context, task)
    except DamagedPartError:
        context.workspace.require_ticket()  # A newer build may have removed the part.
        for location in context.workspace.finished_folders():
            forget_rounds(FinishedWork(location, is_resumed=True))
        raise
