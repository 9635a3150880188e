"""The build where its speed matters: on ten times the corpus, and beside the fastest other tool."""

import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator

from contenders import HERE, Bench, read_all
from measure import run
from ratio import Ratio
from stages import STAGES, WRITE

_MEGATRON = ("https://github.com/NVIDIA/Megatron-LM", "d98e8a64ddf34856e74b24714e3bedb2f5a39553")


def headline(bench: Bench) -> Iterator[Ratio]:
    bench.build("quarter")  # Downloads and freezes the tokenizer.
    rounds = []
    for number in range(1, bench.rounds + 1):
        bare = bench.journal.once(f"round {number}, bare", bench.peer("bare", "tenfold"))
        ours = bench.journal.once(f"round {number}, shardmill", lambda: _twice(bench))
        rounds.append({"bare": bare, **ours})
    took = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    yield Ratio("Ten copies: shardmill / bare script", took["whole"], took["bare"], "s", "at most 1.4")
    yield Ratio(
        "The same from the cache, with another seed", took["cached"], took["bare"], "s", "at most 0.4"
    )
    for stage in STAGES:
        yield Ratio(f"Its share of that build: {stage}", took[stage], took["whole"], "s")
    used = 1000 * took["launcher"], 1000 * 2 * took["second half"]
    yield Ratio("Processor time, in the second half of Tokenize: workers / launcher", used[1], used[0], "ms")
    yield Ratio("Its peak memory / 1 GB", bench.watched("peak", "tenfold")[1], 1000, "MB", "at most 1")
    contenders = {
        layout: lambda layout=layout, copies=copies: _by_stage(bench, layout)[WRITE] / copies
        for layout, copies in (("twentyfold", 20), ("twofold", 2))
    }
    for_each_copy = bench.journal.in_turn(contenders, bench.rounds).values()
    yield Ratio("Write, for each copy: at 20 copies / at 2", *for_each_copy, "s", "at most 1.2")


def _twice(bench: Bench) -> dict[str, float]:
    first = _by_stage(bench, "tenfold")
    shutil.rmtree(bench.work / "scratch/out")
    return first | {"cached": _by_stage(bench, "tenfold", "--seed=1", keeps_cache=True)["whole"]}


def _by_stage(bench: Bench, layout: str, *options: str, keeps_cache: bool = False) -> dict[str, float]:
    corpus, scratch = bench.corpus[layout], bench.work / "scratch" if keeps_cache else bench.scratch()
    read_all(corpus)
    places = ("--out", scratch / "out", "--cache-dir", scratch / "cache")
    done = run(bench.python(), HERE / "stages.py", "build", corpus, *options, *places)
    return {"whole": done.seconds, **json.loads(done.stdout.splitlines()[-1])}


def megatron(bench: Bench) -> Iterator[Ratio]:
    """Its script takes one file, and holds all of that file's tokens in memory."""
    source, corpus = bench.work / "Megatron-LM", bench.corpus["one-file"] / "all.jsonl"
    if not source.exists():
        address, commit = _MEGATRON
        subprocess.run(["git", "clone", "--filter=blob:none", address, source], check=True)
        subprocess.run(["git", "-C", source, "checkout", commit], check=True)

    def theirs() -> float:
        scratch = bench.scratch()
        scratch.mkdir()
        read_all(corpus)
        return run(
            *(bench.python("megatron"), source / "tools/preprocess_data_fast.py", "--input", corpus),
            *("--output-prefix", scratch / "out", "--append-eod", "--use-gigatoken"),
            *("--tokenizer-type=HuggingFaceTokenizer", "--tokenizer-model=openai-community/gpt2"),
        ).seconds

    bench.build("quarter")
    took = bench.journal.in_turn({"Megatron": theirs, "shardmill": bench.ours("one-file")}, bench.rounds)
    yield Ratio("Build: Megatron / shardmill", took["Megatron"], took["shardmill"], "s")
