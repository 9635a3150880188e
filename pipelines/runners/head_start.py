"""Hand a local job's tasks to the pool, the first of them before Beam has been imported."""

from concurrent.futures import Future
from typing import Any

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.runtime.pool import Pool
from shardmill.pipelines.stage import Work, run_task
from shardmill.pipelines.stages.tokenize.encode import TokenizeTask, tokenize
from shardmill.pipelines.stages.tokenize.waves import Wave, list_tasks


class HeadStart:
    """It begins the first wave at once. When Beam's graph submits those tasks, it gets the begun ones."""

    def __init__(self, pool: Pool, context: BuildContext, first_wave: Wave) -> None:
        self._pool, self._context = pool, context
        self._begun: dict[int, Future[Any]] = {
            task.number: pool.submit(run_task, tokenize, context, task)
            for task in list_tasks(context, first_wave)
        }

    def submit(self, work: Work[Any, Any], task: Any) -> Future[Any]:
        if isinstance(task, TokenizeTask) and task.number in self._begun:
            return self._begun.pop(task.number)
        return self._pool.submit(run_task, work, self._context, task)
