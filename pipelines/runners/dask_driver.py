"""Go through the job's stages in the launcher, and hand only their tasks to a cluster."""

import itertools
from collections.abc import Iterable
from typing import Any, Protocol, cast

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.job import stages_for
from shardmill.pipelines.stage import Result, Round, Task, Work
from shardmill.pipelines.stages.tokenize.waves import Wave
from shardmill.schemas.manifest import Manifest


class RunTasks(Protocol):
    def __call__(self, stage: str, work: Work[Task, Result], tasks: Iterable[Task]) -> Iterable[Result]:
        """Each task's result, once, in any order."""


def run_stages(context: BuildContext, first_wave: Wave, run: RunTasks) -> Manifest:
    state: Any = first_wave
    del first_wave  # It lists every file.
    for stage in stages_for(context):
        for action in stage.actions:
            if not isinstance(action, Round):
                state = action(context, state)
            elif not action.repeats:
                results = run(stage.name, action.work, action.list_tasks(context, state))
                state = _join(context, action, state, results)
            else:
                while tasks := _unless_empty(action.list_tasks(context, state)):
                    state = _join(context, action, state, run(stage.name, action.work, tasks))
    return cast(Manifest, state)


def _join(context: BuildContext, action: Round, state: Any, results: Iterable[Any]) -> Any:
    if not action.total:
        return action.join(context, state, results)
    total = action.total()
    for result in results:
        total.add(result)
    return action.join(context, state, total)


def _unless_empty(tasks: Iterable[Task]) -> Iterable[Task] | None:
    """There may be too many to hold at once."""
    rest = iter(tasks)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest) if first else None
