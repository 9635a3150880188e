"""Run a stage's task in place, on a machine of a cluster."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.utils.secret import GcpSecret

from shardmill.pipelines.runtime import events
from shardmill.pipelines.runtime.code_version import code_fingerprint, require_same_code
from shardmill.pipelines.runtime.pool import ONE_THREAD
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.stage import Stage


class RunTask(beam.DoFn):  # type: ignore[misc]
    """From (number, task) to (number, result)."""

    def __init__(self, stage: Stage, context: BuildContext, hub_token_secret: str | None = None) -> None:
        self._stage, self._context, self._hub_token_secret = stage, context, hub_token_secret
        self._code = code_fingerprint()

    def setup(self) -> None:
        require_same_code(self._code)
        _prepare_process(self._hub_token_secret)

    def process(self, numbered: tuple[int, Any]) -> Iterator[tuple[int, Any]]:
        number, task = numbered
        yield number, self._stage.run_task(self._context, task)


@functools.cache
def _prepare_process(hub_token_secret: str | None) -> None:
    os.environ.update(ONE_THREAD)
    if hub_token_secret:
        os.environ["HF_TOKEN"] = GcpSecret(hub_token_secret).get_str().strip()
    if _publish not in events.listeners:
        events.listeners.append(_publish)


def _publish(event: events.Event) -> None:
    if isinstance(event, events.Note):
        events.log(event)
        return
    if isinstance(event, events.Read):
        counts = {"source_bytes": event.size, "documents": event.documents, "tokens": event.tokens}
        counts["reused_documents"] = event.documents * event.is_reused
    else:
        counts = {"rows": event.rows}
    for name, count in counts.items():
        Metrics.counter("shardmill", name).inc(count)
