"""`BuildShards` and `WriteShards`: the job in the user's own pipeline, which has no launcher."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, PBegin, PCollection
from apache_beam.transforms.window import GlobalWindows, SlidingWindows
from apache_beam.utils.windowed_value import WindowedValue

from shardmill.pipelines.beam_stages import Executor, Job, Sum, load_first_wave
from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.steps import Steps, TakeText
from shardmill.pipelines.launch import already_built, prepare
from shardmill.pipelines.launch.prepare import OpenCorpus, OpenOutput
from shardmill.pipelines.runtime.events import warn
from shardmill.pipelines.runtime.pool import available_cores, run_in_subprocess
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.stages import spool
from shardmill.pipelines.stages.tokenize.waves import Wave
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, ConfigError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import ELEMENTS, Manifest

_outputs: weakref.WeakKeyDictionary[beam.Pipeline, set[str]] = weakref.WeakKeyDictionary()


class BuildShards(beam.PTransform):
    """`pipeline | BuildShards(config)` builds the dataset that `config` describes, on the pipeline's runner.

    It gives a PCollection of one `Manifest`, once the dataset is whole. Applying it lists the corpus and
    freezes the tokenizer.
    """

    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        self._config = config.model_copy()

    def expand(self, begin: PBegin) -> PCollection:
        job, first_wave = self._start(begin)
        committed = job.run_stages(first_wave)
        return begin.pipeline | "Once" >> beam.Impulse() | job.once(conclude, AsIter(committed))

    def _start(self, begin: PBegin) -> tuple[Job, PCollection]:
        """The PCollection is empty if the output folder holds this very dataset."""
        if not isinstance(begin, PBegin):
            raise ConfigError(
                "BuildShards reads its own corpus; apply it to the pipeline, or use WriteShards"
            )
        output = prepare.open_output(self._config)
        corpus = prepare.open_corpus(self._config)
        with _prepare_job(begin.pipeline, self._config, output, corpus) as job:
            if already_built.is_built(job.context, corpus.listing):
                no_wave = beam.FlatMap(lambda _: []).with_output_types(Wave)
                return job, begin | "Nothing to do" >> beam.Impulse() | no_wave
            return job, begin | "Start" >> load_first_wave(job, corpus)


class WriteShards(BuildShards):
    """`records | WriteShards(config)` builds a dataset from a PCollection of strings, or of dicts.

    The same elements give the same bytes, in any order and any bundles. It gives a PCollection of one
    `Manifest`, once the dataset is whole.
    """

    def __init__(self, config: DataConfig) -> None:
        super().__init__(config)
        needs_order = {
            "shuffle=False": not config.shuffle,
            "max_samples": config.max_samples,
            "max_tokens": config.max_tokens,
        }
        if given := [name for name, is_given in needs_order.items() if is_given]:
            raise ConfigError(
                f"a PCollection has no order, so WriteShards takes no {given[0]}; leave it out, and choose "
                "the elements in your pipeline"
            )
        if config.data_files or config.dataset_name or config.data_source:
            raise ConfigError(
                "WriteShards reads only its PCollection; remove data_files, dataset_name and data_source, "
                "or use BuildShards"
            )

    def _start(self, records: PCollection) -> tuple[Job, PCollection]:
        if not isinstance(records, PCollection) or not records.is_bounded:
            raise ConfigError(
                "WriteShards takes a bounded PCollection; for a corpus in files, use BuildShards"
            )
        if isinstance(records.windowing.windowfn, SlidingWindows):
            raise ConfigError(
                "sliding windows put each element in several windows, so it would be stored several times; "
                "apply WriteShards before WindowInto"
            )
        config = self._config
        output = prepare.open_output(config)
        listing = Listing(iter(()), None, stamp="", notes=[], text_columns=config.text_columns)
        corpus = OpenCorpus(ELEMENTS, fingerprint_of([ELEMENTS, config.text_column]), listing)
        with _prepare_job(records.pipeline, config, output, corpus) as job:
            first_wave = records | "Spool" >> _Spool(job)
            # The spool holds only texts, which have passed every step but decontamination.
            given = job.context.steps
            steps = Steps(
                [TakeText([spool.TEXT_COLUMN])], benchmarks=given.benchmarks, partition_by=given.partition_by
            )
            return dataclasses.replace(job, context=dataclasses.replace(job.context, steps=steps)), first_wave


@contextlib.contextmanager
def _prepare_job(
    pipeline: beam.Pipeline, config: DataConfig, output: OpenOutput, corpus: OpenCorpus
) -> Iterator[Job]:
    """What the launcher does before a job. A failure leaves nothing behind."""
    runner = type(pipeline.runner).__name__
    if runner == "DaskRunner":
        raise ConfigError(
            "Beam's DaskRunner would run each task many times; call build_shards with runner='DaskRunner'"
        )
    if config.dry_run:
        raise ConfigError("dry_run is for build_shards; leave it out of a pipeline")
    if runner == "DataflowRunner":
        output.require_object_store()
    folder = output.folder
    if folder.location in _outputs.setdefault(pipeline, set()):
        raise ConfigError(
            f"this pipeline already builds {folder.location}; give each transform its own output_dir"
        )
    _outputs[pipeline].add(folder.location)
    folder.workspace.refuse_if_locked()
    folder.workspace.enter()
    try:
        existing = folder.inspect()
        request = prepare.tokenizer_request(config, corpus)._replace(has_foreign_workers=True)
        tokenizer = run_in_subprocess(obtain_tokenizer, request, folder.workspace.draft)
        context = already_built.with_existing(
            prepare.make_context(config, output, corpus, tokenizer), existing
        )
        prepare.begin_build_info(context, config, corpus, worker_versions=None)
        is_stored = not runner.endswith(("DirectRunner", "FnApiRunner"))
        yield Job(context, Executor(config.hub_token_secret), config.workers or available_cores(), is_stored)
    except BaseException:
        folder.clean_up()
        raise


def conclude(context: BuildContext, _: bytes, committed: Iterable[Manifest]) -> Manifest:
    """What the launcher does after a job."""
    output = context.output
    if not (manifest := next(iter(committed), None)):
        output.remove_litter()
        output.clean_up()
        if not (manifest := output.manifest()):
            raise BuildError(f"the dataset in {output.location} was removed during the build; build again")
    for warning in output.build_info().get("warnings", []):
        warn(warning)
    return manifest


class _Spool(beam.PTransform):
    """From the user's elements to tasks that read them in an order of their own."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, records: PCollection) -> PCollection:
        job = self._job
        runs = records | beam.WindowInto(GlobalWindows()) | "Write runs" >> beam.ParDo(_WriteRuns(job))
        state = runs | beam.CombineGlobally(Sum(spool.Runs)) | job.each(already_built.unless_built)
        for action in spool.ACTIONS:
            state = job.apply(action, state)
        return state


class _WriteRuns(beam.DoFn):
    """Only the runs that a finished bundle names are ever read, so a bundle may fail or run twice."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def start_bundle(self) -> None:
        self._job.executor.prepare_process()
        self._writer = spool.RunWriter(self._job.context)

    def process(self, element: Any) -> None:
        self._writer.add(element)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        yield GlobalWindows.windowed_value(self._writer.close())
