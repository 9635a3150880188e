"""The job's stages called in this process, for tests that change their limits or run them many times."""

from types import SimpleNamespace

from shardmill.pipelines.runners.in_turn import run_in_turn
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources import tasks
from shardmill.pipelines.stages import corpus, merge, parts, reading, write
from shardmill.pipelines.stages.prepare import begin_build_info, make_context, open_corpus, open_output
from shardmill.pipelines.stages.task import run_task
from shardmill.pipelines.stages.waves import first_wave
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas import DataConfig


def shrink(patch, task_bytes=300, part_bytes=500, writer_tokens=200):
    """Make the stages' limits tiny, so that a small corpus meets every boundary."""
    patch.setattr(tasks, "piece_size", lambda file: task_bytes)
    patch.setattr(reading, "BATCH_CHARACTERS", 100)
    patch.setattr(parts, "PART_BYTES", part_bytes)
    patch.setattr(write, "WRITER_TOKENS", writer_tokens)
    patch.setattr(corpus, "BUCKET_TOKENS", 300)


def force_merging(patch, fan_in):
    patch.setattr(merge, "DISK_FAN_IN", fan_in)
    patch.setattr(merge, "OBJECT_FAN_IN", fan_in)


def run_job(context, corpus, after=lambda stage: None, cores=1):
    """Each stage's results come in reverse, and `after` is called with its name once they are all there."""

    def run(stage, work, tasks):
        results = [run_task(work, context, task) for task in tasks]
        after(stage)
        return reversed(results)

    return run_in_turn(context, first_wave(context, corpus.listing.tasks, cores), run)


class Stages:
    def __init__(self, folder, **tokenizer_settings):
        self.folder, self._settings = folder, tokenizer_settings
        self.tokenizer = run_in_subprocess(obtain_tokenizer, DataConfig(**tokenizer_settings), str(folder))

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
        begin_build_info(context, config, corpus, None, None)
        return context, corpus

    def run(self, source, out, after=lambda stage: None, cores=1, **settings):
        context, corpus = self.prepare(source, out, **settings)
        return SimpleNamespace(manifest=run_job(context, corpus, after, cores), **context.output.build_info())
