"""The job's stages called in this process, for tests that change their limits or run them many times."""

import dataclasses
from types import SimpleNamespace

from shardmill.pipelines import job
from shardmill.pipelines.launch.prepare import (
    begin_build_info,
    make_context,
    open_corpus,
    open_output,
    tokenizer_request,
)
from shardmill.pipelines.parts import corpus, merging, part_file
from shardmill.pipelines.runners.dask_driver import run_stages
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources import tasks
from shardmill.pipelines.stage import Round, run_task
from shardmill.pipelines.stages.tokenize import reading
from shardmill.pipelines.stages.tokenize.waves import first_wave
from shardmill.pipelines.stages.write import shards
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas import DataConfig


def shrink(patch, task_bytes=300, part_bytes=500, writer_tokens=200):
    """Make the stages' limits tiny, so that a small corpus meets every boundary."""
    patch.setattr(tasks, "piece_size", lambda file: task_bytes)
    patch.setattr(reading, "BATCH_CHARACTERS", 100)
    patch.setattr(part_file, "PART_BYTES", part_bytes)
    patch.setattr(shards, "WRITER_TOKENS", writer_tokens)
    patch.setattr(corpus, "BUCKET_TOKENS", 300)


def force_merging(patch, fan_in):
    patch.setattr(merging, "DISK_FAN_IN", fan_in)
    patch.setattr(merging, "OBJECT_FAN_IN", fan_in)


def replace_in_job(patch, function, replacement):
    """The stages hold their functions themselves, so patching a module would not reach them."""

    def replaced(action):
        if not isinstance(action, Round):
            return replacement if action is function else action
        return Round(**{name: replaced(each) for name, each in vars(action).items()})

    stages = [dataclasses.replace(each, actions=list(map(replaced, each.actions))) for each in job.STAGES]
    patch.setattr(job, "STAGES", stages)


def run_job(context, corpus, after=lambda stage: None, cores=1):
    """Each stage's results come in reverse, and `after` is called with its name once they are all there."""

    def run(stage, work, tasks):
        results = [run_task(work, context, task) for task in tasks]
        after(stage)
        return reversed(results)

    return run_stages(context, first_wave(context, corpus.listing.tasks, cores), run)


class Stages:
    def __init__(self, folder, **tokenizer_settings):
        self.folder, self._settings = folder, tokenizer_settings
        request = tokenizer_request(DataConfig(**tokenizer_settings))
        self.tokenizer = run_in_subprocess(obtain_tokenizer, request, str(folder))

    def prepare(self, source, out, **settings):
        """What a launcher does before the job. The cache is the build's own, unless `cache_dir` is given."""
        defaults = {"data_files": source, "max_seq_len": 64, "cache_dir": f"{out}.cache"}
        config = DataConfig(output_dir=out, **defaults | self._settings | settings)
        output = open_output(config)
        workspace = output.folder.workspace
        workspace.enter()
        for path in self.folder.glob("tokenizer/*"):
            workspace.storage.write(f"{workspace.draft}/tokenizer/{path.name}", [path.read_bytes()])
        corpus = open_corpus(config)
        context = make_context(config, output, corpus, self.tokenizer)
        begin_build_info(context, config, corpus, None)
        return context, corpus

    def run(self, source, out, after=lambda stage: None, cores=1, **settings):
        context, corpus = self.prepare(source, out, **settings)
        return SimpleNamespace(manifest=run_job(context, corpus, after, cores), **context.output.build_info())
