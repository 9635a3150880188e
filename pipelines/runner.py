"""Run Beam pipelines on this machine, with their heavy steps in a pool of processes."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from shardmill.pipelines.pool import Pool
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.storage import write_whole
from shardmill.schemas.errors import ConfigError


def check_beam_options(flags: list[str]) -> None:
    if not flags:
        return
    for before, word in zip(["", *flags], flags, strict=False):
        if not word.startswith("-") and (not before.startswith("-") or "=" in before):
            raise ConfigError("only Beam's options may follow `--`; put files and other words before it")
    try:
        known = PipelineOptions(flags).get_all_options()
        unknown = PipelineOptions(flags).get_all_options(retain_unknown_options=True).keys() - known.keys()
    except (SystemExit, Exception) as error:  # argparse has printed its own complaint before it exits.
        raise ConfigError("Beam does not take the options after `--`") from error
    if unknown:
        raise ConfigError(f"Beam has no option --{min(unknown)}; only Beam's options may follow `--`")
    if known["direct_running_mode"] != "in_memory" or known["direct_num_workers"] != 1 or known["runner"]:
        raise ConfigError(
            "shardmill sets Beam's runner, its mode and its workers; use --runner and --workers"
        )


@dataclass(frozen=True)
class LocalRunner:
    """A step is a plain function of the recipe, an element and the side inputs."""

    recipe: Recipe
    pool: Pool
    flags: list[str]

    def pipeline(self) -> beam.Pipeline:
        # The DirectRunner's Python engine, by name: plain `DirectRunner` would try to download Prism.
        return beam.Pipeline(FnApiRunner(), PipelineOptions(self.flags, pipeline_type_check=False))

    def heavy(self, step: Callable[..., Any], *side_inputs: Any) -> beam.PTransform:
        return beam.ParDo(_InPool(self.pool, step, self.recipe), *side_inputs)

    def light(self, step: Callable[..., Any], *side_inputs: Any) -> beam.PTransform:
        return beam.Map(lambda *args: self.pool.run_here(step, self.recipe, *args), *side_inputs)

    def run(self, pipeline: beam.Pipeline) -> None:
        pipeline.run().wait_until_finish()

    def collect(self, elements: beam.PCollection) -> list[Any]:
        """Run their pipeline and return them. Beam hands nothing back, so they come through a file."""
        path = self.recipe.parts_folder / "collected.pickle"

        def store(recipe: Recipe, values: list[Any]) -> None:
            with write_whole(path, durable=False) as file:
                pickle.dump(values, file)

        elements | "Collect" >> beam.combiners.ToList() | "Store" >> self.light(store)
        self.run(elements.pipeline)
        return list(pickle.loads(path.read_bytes()))


class _InPool(beam.DoFn):  # type: ignore[misc]
    """Queues a whole bundle, so that a process takes the next task as soon as it is free.

    Beam's own threads would deal the tasks out in advance, and each costs set-up time under the one GIL.
    """

    def __init__(self, pool: Pool, step: Callable[..., Any], recipe: Recipe) -> None:
        self._pool, self._step, self._recipe = pool, step, recipe

    def start_bundle(self) -> None:
        self._futures: list[Future[Any]] = []

    def process(self, element: Any, *side_inputs: Any) -> None:
        self._futures.append(self._pool.submit(self._step, self._recipe, element, *side_inputs))

    def finish_bundle(self) -> Iterator[Any]:
        for future in self._futures:
            yield GlobalWindows.windowed_value(future.result())
