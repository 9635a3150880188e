"""What is measured of the loader, and against which target."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from contenders import HERE, Bench, read_all
from measure import run
from mixed import KINDS
from random_shards import write_random_shards
from ratio import Ratio
from shardmill.loader import ShardReader

_UNIT = "M tokens/s"


def loader(bench: Bench) -> Iterator[Ratio]:
    folder = _rows(bench)
    peers = dict.fromkeys(("datasets", "litdata", "datatrove"), bench.python("peers"))
    try:
        peers["mosaic"] = bench.python("mosaic")
    except subprocess.CalledProcessError:
        print("Mosaic does not install here, and is left out.", file=sys.stderr)

    def speed(name: str, *arguments: object) -> float:
        read_all(folder / ("rows.npy" if name == "bare" else name if name in peers else "shardmill"))
        done = run(peers.get(name) or bench.python(), HERE / "load.py", name, folder, *arguments)
        return float(done.stdout.split()[-1]) / 1e6

    def speeds(names: list[str], *arguments: object) -> dict[str, float]:
        contenders = {f"{name} {arguments}": partial(speed, name, *arguments) for name in names}
        return dict(zip(names, bench.journal.in_turn(contenders, bench.rounds).values(), strict=True))

    first = speeds(["shardmill", "unchecked", "bare"], 0, "first")
    for what, name in (("with checksums", "shardmill"), ("without", "unchecked")):
        yield Ratio(f"Loader, first epoch: {what} / bare gather", first[name], first["bare"], _UNIT)
    for workers in (0, 2):
        rates = speeds(["shardmill", "isolating", *["bare"] * (not workers), *peers], workers)
        how, ours = f"Loader, {workers} workers", rates["shardmill"]
        if not workers:
            yield Ratio(f"{how}: shardmill / bare gather", ours, rates["bare"], _UNIT)
        for peer in peers:
            yield Ratio(f"{how}: shardmill / {peer}", ours, rates[peer], _UNIT)
        best = max(rates[peer] for peer in peers)
        yield Ratio(f"{how}: isolate_documents / fastest peer", rates["isolating"], best, _UNIT)


def _rows(bench: Bench) -> Path:
    folder = bench.work / "rows"
    if not (folder / "rows.npy").exists():
        bench.build("jsonl", "--overwrite", out=folder / "shardmill")
        rows = np.stack([row["input_ids"] for row in ShardReader(folder / "shardmill")])
        np.save(folder / "partial.npy", rows)
        (folder / "partial.npy").rename(folder / "rows.npy")
    return folder


def start(bench: Bench) -> Iterator[Ratio]:
    dataset, python = bench.work / "many-shards", bench.python()
    if not (dataset / "manifest.json").exists():
        bench.build("quarter", "--num-shards=100000", "--max-seq-len=128", out=dataset)
    opening = f"from shardmill.loader import ShardLoader; loader = ShardLoader({str(dataset)!r}, 32)"
    saving = f"{opening}; loader.skip(10**9); import json; print(json.dumps(loader.state_dict()))"
    state = json.loads(run(python, "-c", saving).stdout)
    scripts = {
        "import torch": "import torch",
        "first batch": f"{opening}; next(iter(loader))",
        "resume": f"{opening}; loader.load_state_dict({state}); next(iter(loader))",
    }
    contenders = {name: lambda code=code: run(python, "-c", code).seconds for name, code in scripts.items()}
    took = bench.journal.in_turn(contenders, bench.rounds)
    for name in ("first batch", "resume"):
        yield Ratio(
            f"100,000 shards: {name} / import torch", took[name], took["import torch"], "s", "at most 3"
        )


def resume(bench: Bench) -> Iterator[Ratio]:
    """The shards are small, so that the 256 lanes read all of them at once."""
    dataset = bench.work / "small-shards"
    if not (dataset / "manifest.json").exists():
        shutil.rmtree(dataset, ignore_errors=True)
        write_random_shards(dataset, num_shards=20_000, rows_per_shard=80, max_seq_len=128, vocab_size=50_000)

    def seconds(ranks: int) -> float:
        read_all(dataset)
        return float(run(bench.python(), HERE / "resumed.py", dataset, ranks).stdout)

    took = bench.journal.in_turn(
        {"fresh": partial(seconds, 1), "resumed": partial(seconds, 256)}, bench.rounds
    )
    what = "20,000 shards: an epoch of 256 lanes on one rank / a fresh one"
    yield Ratio(what, took["resumed"], took["fresh"], "s", "at most 2")


def mixtures(bench: Bench) -> Iterator[Ratio]:
    """The same corpus in 3 partitions and in 300."""
    few, many = bench.work / "3-sources", bench.work / "300-sources"
    for dataset, template in (
        (few, "{{ _tokens % 3 }}"),
        (many, "{{ _tokens % 20 }}/{{ _tokens // 20 % 15 }}"),
    ):
        if not (dataset / "manifest.json").exists():
            bench.build("jsonl", f"--partition-by={template}", out=dataset)

    def speed(dataset: Path, kind: str) -> float:
        read_all(dataset)
        return float(run(bench.python(), HERE / "mixed.py", dataset, kind).stdout)

    for kind in KINDS:
        contenders = {f"{each.name}, {kind}": partial(speed, each, kind) for each in (many, few)}
        rates = bench.journal.in_turn(contenders, bench.rounds).values()
        yield Ratio(f"With {kind}: 300 sources / 3", *rates, "rows/s", "at least 0.2")
    first = f"from shardmill.loader import ShardLoader; next(iter(ShardLoader({str(many)!r}, 32, repeats=2)))"
    commands = {
        "first batch": [bench.python(), "-c", first],
        "plan": [bench.python().with_name("shardmill"), "plan", many],
    }
    contenders = {name: lambda words=words: run(*words).seconds for name, words in commands.items()}
    for name, seconds in bench.journal.in_turn(contenders, bench.rounds).items():
        yield Ratio(f"300 sources: {name} / 5 s", seconds, 5, "s", "at most 1")
