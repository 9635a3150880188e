"""What surrounds every task, on any runner."""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.merge import forget_rounds
from shardmill.pipelines.stages.parts import DamagedPartError

Task = TypeVar("Task")
Result = TypeVar("Result")

Work = Callable[[BuildContext, Task], Result]
"""It may run twice, even at once."""


class Total(Protocol):
    """A result that adds up in any order. Made with no arguments, it is zero."""

    def add(self, other: Self) -> None: ...


def run_task(work: Work[Task, Result], context: BuildContext, task: Task) -> Result:
    context.workspace.require_ticket()
    try:
        return work(context, task)
    except DamagedPartError:
        context.workspace.require_ticket()  # A newer build may have removed the part.
        for location in context.workspace.finished_folders():
            forget_rounds(FinishedWork(location, is_resumed=True))
        raise
