"""The job's stages called in this process, for tests that change their limits or run them many times."""

import json
from types import SimpleNamespace

from shardmill.pipelines.curation.steps import steps_for
from shardmill.pipelines.job import run_job
from shardmill.pipelines.output.folder import OutputFolder
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources import tasks
from shardmill.pipelines.sources.registry import build_text_source, listing_of
from shardmill.pipelines.stages import corpus, merge, parts, reading, write
from shardmill.pipelines.stages.cache import TokenCache
from shardmill.pipelines.stages.context import BuildContext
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


class InProcess:
    """A runner. `after` is called with each stage's name and the state that follows it."""

    def __init__(self, after=lambda name, state: None):
        self._after = after

    def run(self, context, stages, state):
        for stage in stages:
            results = [stage.run_task(context, task) for task in stage.split(context, state)]
            state = stage.join(context, state, reversed(results))
            self._after(stage.name, state)
        return state


class Stages:
    def __init__(self, folder, **tokenizer_settings):
        self.folder = folder
        self.tokenizer = run_in_subprocess(obtain_tokenizer, DataConfig(**tokenizer_settings), str(folder))
        self._builds = 0

    def prepare(self, source, out, **settings):
        """What a launcher does before the job. The cache is the build's own, unless `cache_dir` is given."""
        config = DataConfig(**{"data_files": source, "max_seq_len": 64} | settings)
        self._builds += 1
        workspace = Workspace(str(out), f"build{self._builds}")
        workspace.enter()
        for path in self.folder.glob("tokenizer/*"):
            workspace.storage.write(f"{workspace.draft}/tokenizer/{path.name}", [path.read_bytes()])
        report = {"build_id": workspace.build_id, "started": "2026-01-01T00:00Z"}
        workspace.storage.write(f"{workspace.draft}/build.json", [json.dumps(report).encode()])
        source = build_text_source(config)
        listing = listing_of(source, config)
        context = BuildContext(
            self.tokenizer.decide_markers(config.settings()),
            steps_for(config, listing.text_column),
            self.tokenizer,
            "local",
            source.source_fingerprint(),
            OutputFolder(workspace, config.overwrite),
            TokenCache(config.cache_dir or f"{out}.cache", str(out)),
            config.remove_cache,
        )
        return context, listing

    def run(self, source, out, runner=None, **settings):
        context, listing = self.prepare(source, out, **settings)
        run_job(runner or InProcess(), context, listing)
        return SimpleNamespace(manifest=context.output.manifest(), **context.output.report())
