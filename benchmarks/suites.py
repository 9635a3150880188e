"""What is measured, and against which target."""

import json
import operator
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from corpus import Corpus
from measure import Finished, in_turn, python_of, run
from shardmill.loader import ShardReader

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Ratio(NamedTuple):
    what: str
    top: float
    bottom: float
    unit: str
    target: str = ""
    """Such as `at most 2`."""

    @property
    def value(self) -> float:
        return self.top / self.bottom

    @property
    def verdict(self) -> str:
        if not self.target:
            return ""
        compare = operator.le if self.target.startswith("at most") else operator.ge
        return "met" if compare(self.value, float(self.target.split()[-1])) else "MISSED"


def _read_all(data: Path) -> None:
    """So that every contender finds it in the page cache."""
    for path in filter(Path.is_file, [data, *data.rglob("*")]):
        with path.open("rb") as file:
            while file.read(2**22):
                pass


@dataclass(frozen=True)
class Bench:
    work: Path
    rounds: int
    slow_rounds: int

    @property
    def corpus(self) -> Corpus:
        return Corpus(self.work / "corpus")

    def _build(self, layout: str, *options: object, out: Path | None = None, watch: bool = False) -> Finished:
        """With an empty token cache."""
        corpus, scratch = self.corpus[layout], self._scratch()
        _read_all(corpus)
        command = [python_of("ours", self.work).with_name("shardmill"), "build", corpus, *options]
        return run(
            *command, "--out", out or scratch / "out", "--cache-dir", scratch / "cache", watch_memory=watch
        )

    def _ours(self, layout: str, *options: object) -> Callable[[], float]:
        self.corpus[layout]  # Made now, and not in the middle of a round.
        return lambda: self._build(layout, *options).seconds

    def _peer(self, name: str, layout: str) -> Callable[[], float]:
        python, corpus = python_of("peers", self.work), self.corpus[layout]

        def seconds() -> float:
            _read_all(corpus)
            return run(python, HERE / "peer_build.py", name, corpus, self._scratch() / "out").seconds

        return seconds

    def _scratch(self) -> Path:
        shutil.rmtree(self.work / "scratch", ignore_errors=True)
        return self.work / "scratch"

    def build(self) -> Iterator[Ratio]:
        smollm2 = ("--tokenizer", SMOLLM2)
        on_1x = (*smollm2, "--engine=tokenizers", "--worker-python", python_of("worker", self.work))
        contenders = {
            "bare": self._peer("bare", "jsonl"),
            "jsonl": self._ours("jsonl"),
            "bare, quarter": self._peer("bare", "quarter"),
            "quarter": self._ours("quarter"),
            "one worker": self._ours("jsonl", "--workers=1"),
            "one worker, quarter": self._ours("quarter", "--workers=1"),
            **{
                layout: self._ours(layout) for layout in ("gzip", "zstd", "parquet", "one-file", "tiny-files")
            },
            "best-fit": self._ours("jsonl", "--packing=best-fit"),
            "SmolLM2": self._ours("jsonl", *smollm2),
            "SmolLM2 on 1.x": self._ours("jsonl", *on_1x),
            "datatrove": self._peer("datatrove", "jsonl"),
            "datasets": self._peer("datasets", "jsonl"),
        }
        for options in ((), smollm2, on_1x):  # Downloads and freezes the tokenizers.
            self._build("quarter", *options)
        took = in_turn(contenders, self.rounds, dict.fromkeys(("datatrove", "datasets"), self.slow_rounds))
        ours, added = took["jsonl"], took["jsonl"] - took["quarter"]
        yield Ratio("Build: shardmill / bare script", ours, took["bare"], "s", "at most 2")
        for peer in sorted(took.keys() & {"datatrove", "datasets"}):
            yield Ratio(f"Build: {peer} / shardmill", took[peer], ours, "s", "at least 25")
        yield Ratio(
            "Added time: shardmill / bare script",
            added,
            took["bare"] - took["bare, quarter"],
            "s",
            "at most 1.4",
        )
        yield Ratio(
            "Added time: one worker / two",
            took["one worker"] - took["one worker, quarter"],
            added,
            "s",
            "at least 1.8",
        )
        for layout in ("gzip", "zstd", "parquet", "one-file"):
            yield Ratio(f"Build: {layout} / jsonl", took[layout], ours, "s", "at most 1.25")
        yield Ratio("Build: 100,000 files / 16", took["tiny-files"], ours, "s", "at most 3")
        yield Ratio("Build: best-fit / concat", took["best-fit"], ours, "s", "at most 1.25")
        yield Ratio("Build: SmolLM2 / GPT-2", took["SmolLM2"], ours, "s", "at most 2")
        yield Ratio(
            "Build: SmolLM2 on tokenizers 1.x / GPT-2", took["SmolLM2 on 1.x"], ours, "s", "at most 2"
        )

    def clean(self) -> Iterator[Ratio]:
        filtering = ("--where=meta.source != 'dict-foldoc'", r"--template={{ meta.source }}\n\n{{ text }}")
        decontaminate, near = ("--decontaminate", self.corpus["evals"]), "--dedup=near"
        recipes = {
            "--where and --template": (filtering, 1.3),
            "--dedup exact": (("--dedup=exact",), 1.15),
            "--decontaminate": (decontaminate, 1.8),
            "--dedup near": ((near,), 2.0),
            "all together": ((*filtering, *decontaminate, near), 2.5),
        }
        self._build("quarter")
        contenders = {name: self._ours("jsonl", *options) for name, (options, _) in recipes.items()}
        took = in_turn({"plain": self._ours("jsonl"), **contenders}, self.rounds)
        for name, (_, most) in recipes.items():
            yield Ratio(f"Cleaning: {name} / plain", took[name], took["plain"], "s", f"at most {most}")

        once, tenfold = (
            self._build(name, *recipes["all together"][0], watch=True) for name in ("jsonl", "tenfold")
        )
        yield Ratio(
            "Cleaning: ten times the documents / once", tenfold.seconds, once.seconds, "s", "at most 11"
        )
        peak = max(once.peak_bytes, tenfold.peak_bytes) / 1e6
        yield Ratio("Cleaning: peak memory of those / 1 GB", peak, 1000, "MB", "at most 1")
        if self.slow_rounds:
            yield from self._against_minhash(took["--dedup near"])

    def _against_minhash(self, our_seconds: float) -> Iterator[Ratio]:
        """One round, since it takes minutes."""
        self._build("jsonl", "--dedup=near")
        lists = (self.work / "scratch/out/dropped").glob("*.arrow")
        ours = {each for path in lists for each in pa.ipc.open_stream(path).read_all()["doc_id"].to_pylist()}
        done = run(
            python_of("peers", self.work), HERE / "peer_minhash.py", self.corpus["jsonl"], self._scratch()
        )
        theirs = set(json.loads(done.stdout.splitlines()[-1]))
        yield Ratio(
            "Cleaning: datatrove's MinHash / --dedup near", done.seconds, our_seconds, "s", "at least 20"
        )
        for name, removed in (("shardmill", ours), ("datatrove", theirs)):
            yield Ratio(
                f"Near duplicates: removed by both / by {name}", len(ours & theirs), len(removed), "documents"
            )

    def chat(self) -> Iterator[Ratio]:
        """TRL has one round, since it takes minutes."""
        options = ("--chat", "--tokenizer", SMOLLM2, "--max-seq-len=4096")
        peak = self._build("chats", *options, watch=True).peak_bytes / 1e6  # It also freezes the tokenizer.
        ours = in_turn({"chat": self._ours("chats", *options)}, self.rounds)["chat"]
        yield Ratio("Chat: peak memory / 1 GB", peak, 1000, "MB", "at most 1")
        if self.slow_rounds:
            arguments = (self.corpus["chats"], self._scratch(), SMOLLM2, 4096)
            theirs = run(python_of("peers", self.work), HERE / "peer_sft.py", *arguments).seconds
            yield Ratio("Chat: TRL's SFTTrainer / shardmill", theirs, ours, "s", "at least 5")

    def scale(self) -> Iterator[Ratio]:
        """One round, since these take minutes."""
        self._build("quarter")
        done = {
            name: self._build(name, watch=True)
            for name in ("jsonl", "tenfold", "one-gzip", "tenfold-gzip", "words")
        }
        # A lone worker meets every word in one copy too, so only the amount of text differs.
        done |= {
            f"{name}, alone": self._build(name, "--workers=1", watch=True) for name in ("jsonl", "tenfold")
        }
        peaks = {name: each.peak_bytes / 1e6 for name, each in done.items()}
        yield Ratio(
            "Build: ten times the text / once",
            done["tenfold"].seconds,
            done["jsonl"].seconds,
            "s",
            "at most 11",
        )
        yield Ratio("Peak memory: the largest below / 1 GB", max(peaks.values()), 1000, "MB", "at most 1")
        for what, more, less in (
            ("ten times the text / once", "tenfold", "jsonl"),
            ("the same with one worker", "tenfold, alone", "jsonl, alone"),
            ("the same in one gzip file", "tenfold-gzip", "one-gzip"),
        ):
            yield Ratio(f"Peak memory: {what}", peaks[more], peaks[less], "MB", "at most 1.25")
        yield Ratio(
            "Peak memory: 30 million distinct words / the corpus", peaks["words"], peaks["jsonl"], "MB"
        )

    def loader(self) -> Iterator[Ratio]:
        folder = self._rows()
        pythons = dict.fromkeys(("shardmill", "isolating", "bare"), python_of("ours", self.work))
        peers = dict.fromkeys(("datasets", "litdata", "datatrove"), python_of("peers", self.work))
        try:
            peers["mosaic"] = python_of("mosaic", self.work)
        except subprocess.CalledProcessError:
            print("Mosaic does not install here, and is left out.", file=sys.stderr)

        def speed(python: Path, name: str, *arguments: object) -> float:
            _read_all(folder / ("rows.npy" if name == "bare" else name if name in peers else "shardmill"))
            return float(run(python, HERE / "load.py", name, folder, *arguments).stdout.split()[-1]) / 1e6

        first = in_turn(
            {
                name: partial(speed, pythons["bare"], name, 0, "first")
                for name in ("shardmill", "unchecked", "bare")
            },
            self.rounds,
        )
        for what, name in (("with checksums", "shardmill"), ("without", "unchecked")):
            yield Ratio(
                f"Loader, first epoch: {what} / bare gather", first[name], first["bare"], "M tokens/s"
            )

        for workers in (0, 2):
            entrants = {
                name: python for name, python in (pythons | peers).items() if name != "bare" or not workers
            }
            rates = in_turn(
                {name: partial(speed, python, name, workers) for name, python in entrants.items()},
                self.rounds,
            )
            how, unit = f"Loader, {workers} workers", "M tokens/s"
            if not workers:
                yield Ratio(
                    f"{how}: shardmill / bare gather", rates["shardmill"], rates["bare"], unit, "at least 0.7"
                )
            for peer in peers:
                yield Ratio(
                    f"{how}: shardmill / {peer}",
                    rates["shardmill"],
                    rates[peer],
                    unit,
                    f"at least {1 if workers else 3}",
                )
            best = max(rates[peer] for peer in peers)
            yield Ratio(
                f"{how}: isolate_documents / fastest peer", rates["isolating"], best, unit, "at least 1"
            )

    def _rows(self) -> Path:
        folder = self.work / "rows"
        if not (folder / "rows.npy").exists():
            self._build("jsonl", "--overwrite", out=folder / "shardmill")
            rows = np.stack([row["input_ids"] for row in ShardReader(folder / "shardmill")])
            np.save(folder / "partial.npy", rows)
            (folder / "partial.npy").rename(folder / "rows.npy")
        return folder

    def start(self) -> Iterator[Ratio]:
        dataset, python = self.work / "many-shards", python_of("ours", self.work)
        if not (dataset / "manifest.json").exists():
            self._build("quarter", "--num-shards=100000", "--max-seq-len=128", out=dataset)
        opening = f"from shardmill.loader import ShardLoader; loader = ShardLoader({str(dataset)!r}, 32)"
        state = json.loads(
            run(
                python,
                "-c",
                f"{opening}; loader.skip(10**9); import json; print(json.dumps(loader.state_dict()))",
            ).stdout
        )
        scripts = {
            "import torch": "import torch",
            "first batch": f"{opening}; next(iter(loader))",
            "resume": f"{opening}; loader.load_state_dict({state}); next(iter(loader))",
        }
        took = in_turn(
            {name: lambda code=code: run(python, "-c", code).seconds for name, code in scripts.items()},
            self.rounds,
        )
        for name in ("first batch", "resume"):
            yield Ratio(
                f"100,000 shards: {name} / import torch", took[name], took["import torch"], "s", "at most 3"
            )
