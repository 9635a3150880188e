"""The shape that every stage of the job has, and that every runner knows how to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.stages.context import BuildContext


@dataclass(frozen=True)
class Stage:
    """Three plain functions. `split` and `join` run once, and pass the job's small state along."""

    name: str
    split: Callable[[BuildContext, Any], Iterable[Any]]
    """From the state to tasks, each of which carries all that it needs."""
    work: Callable[[BuildContext, Any], Any]
    """From a task to its result. It may run twice, even at once."""
    join: Callable[[BuildContext, Any, Iterable[Any]], Any]
    """From the state and the results, in any order, to the next state."""
    ends_job: bool = False
    """Whether its `join` publishes the dataset, and leaves no state."""

    def run_task(self, context: BuildContext, task: Any) -> Any:
        context.workspace.require_ticket()
        return self.work(context, task)
