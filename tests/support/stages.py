"""The job's stages called in this process, for tests that change their limits or run them many times."""

import shutil

from shardmill.pipelines.pool import run_apart
from shardmill.pipelines.sources import files
from shardmill.pipelines.sources.registry import build_text_source, listing_of
from shardmill.pipelines.stages import corpus, plan, tokenize
from shardmill.pipelines.stages.commit import describe_dataset
from shardmill.pipelines.stages.count import add_tallies, count, count_tasks
from shardmill.pipelines.stages.hold_out import find_candidates, hold_out, merge_candidates
from shardmill.pipelines.stages.prefix import tokenize_in_waves
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.write import write
from shardmill.pipelines.tokenizer.remembered import obtain_tokenizer
from shardmill.schemas import DataConfig


def shrink(patch, task_bytes=300, part_bytes=500, writer_tokens=200):
    """Make the stages' limits tiny, so that a small corpus meets every boundary."""
    patch.setattr(files, "task_size", lambda size: task_bytes)
    patch.setattr(files, "MIN_REMOTE_TASK_BYTES", task_bytes)
    patch.setattr(tokenize, "BATCH_CHARACTERS", 100)
    patch.setattr(tokenize, "PART_BYTES", part_bytes)
    patch.setattr(plan, "WRITER_TOKENS", writer_tokens)
    patch.setattr(corpus, "BUCKET_TOKENS", 300)


class Stages:
    def __init__(self, folder, **tokenizer_settings):
        self.folder = folder
        self.tokenizer = run_apart(obtain_tokenizer, DataConfig(**tokenizer_settings), folder)

    def run(self, source, out, **settings):
        config = DataConfig(**{"data_files": source, "max_seq_len": 64} | settings)
        shutil.copytree(self.folder, out)
        source = build_text_source(config)
        settings = self.tokenizer.decide_markers(config.settings())
        recipe = Recipe(settings, self.tokenizer, "local", source.source_fingerprint(), out / "parts", out)

        def run_wave(tasks, budget=None):
            return [tokenize.tokenize(recipe, task, budget) for task in tasks]

        listed = listing_of(source, config).tasks
        limited = settings.max_samples or settings.max_tokens
        tasks = tokenize_in_waves(recipe, listed, run_wave) if limited else run_wave(enumerate(listed))
        whole = corpus.number_parts(recipe, tasks)
        if settings.val_size:
            candidates = (find_candidates(recipe, numbers, whole) for numbers in count_tasks(whole))
            whole = hold_out(recipe, merge_candidates(settings.val_size, candidates), whole)
        tally = add_tallies(count(recipe, numbers, whole) for numbers in count_tasks(whole))
        planned = plan.make_plan(recipe, tally, tasks)
        written = [write(recipe, task, whole) for task in planned.tasks]
        outcome = describe_dataset(recipe, planned, whole, tasks, written)
        shutil.rmtree(out / "parts")
        (out / "manifest.json").write_text(outcome.manifest.model_dump_json())
        return outcome
