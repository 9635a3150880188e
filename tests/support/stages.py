"""The job's stages called in this process, for tests that change their limits or run them many times."""

import shutil

from shardmill.pipelines.pool import Pool
from shardmill.pipelines.sources.registry import build_text_source
from shardmill.pipelines.stages.commit import describe_dataset
from shardmill.pipelines.stages.corpus import number_parts
from shardmill.pipelines.stages.count import add_tallies, count, count_tasks
from shardmill.pipelines.stages.plan import make_plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import tokenize
from shardmill.pipelines.stages.write import write
from shardmill.pipelines.tokenizer.remembered import obtain_tokenizer
from shardmill.schemas import DataConfig


class Stages:
    def __init__(self, folder, **tokenizer_settings):
        self.folder = folder
        with Pool(1, print) as pool:
            self.tokenizer = pool.submit(obtain_tokenizer, DataConfig(**tokenizer_settings), folder).result()

    def run(self, source, out, **settings):
        config = DataConfig(**{"data_files": source, "max_seq_len": 64} | settings)
        shutil.copytree(self.folder, out)
        source = build_text_source(config)
        recipe = Recipe(
            self.tokenizer.decide_markers(config.settings()),
            self.tokenizer,
            "local",
            source.source_fingerprint(),
            out / "parts",
            out,
        )
        tasks = [tokenize(recipe, task) for task in enumerate(source.listing().tasks)]
        corpus = number_parts(recipe, tasks)
        tally = add_tallies(count(recipe, numbers, corpus) for numbers in count_tasks(corpus))
        plan = make_plan(recipe, tally, tasks)
        outcome = describe_dataset(recipe, plan, tasks, [write(recipe, task, corpus) for task in plan.tasks])
        shutil.rmtree(out / "parts")
        (out / "manifest.json").write_text(outcome.manifest.model_dump_json())
        return outcome
