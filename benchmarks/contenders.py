"""What the suites share: the corpus, the environments, and how a build is timed."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from corpus import Corpus
from journal import Journal
from measure import Finished, python_of, run

HERE = Path(__file__).parent


def read_all(data: Path) -> None:
    """So that every contender finds it in the page cache."""
    for path in filter(Path.is_file, [data, *data.rglob("*")]):
        with path.open("rb") as file:
            while file.read(2**22):
                pass


@dataclass(frozen=True)
class Bench:
    work: Path
    journal: Journal
    rounds: int
    slow_rounds: int
    is_quick: bool

    @property
    def corpus(self) -> Corpus:
        return Corpus(self.work / "corpus")

    def python(self, environment: str = "ours") -> Path:
        is_here = self.is_quick and environment == "ours"
        return Path(sys.executable) if is_here else python_of(environment, self.work)

    def scratch(self) -> Path:
        shutil.rmtree(self.work / "scratch", ignore_errors=True)
        return self.work / "scratch"

    def build(self, layout: str, *options: object, out: Path | None = None, watch: bool = False) -> Finished:
        """With an empty token cache."""
        corpus, scratch = self.corpus[layout], self.scratch()
        read_all(corpus)
        command = [self.python().with_name("shardmill"), "build", corpus, *options]
        return run(
            *command, "--out", out or scratch / "out", "--cache-dir", scratch / "cache", watch_memory=watch
        )

    def watched(self, name: str, layout: str, *options: object) -> tuple[float, float]:
        """One build's seconds, and its peak in MB."""

        def measure() -> tuple[float, float]:
            done = self.build(layout, *options, watch=True)
            return done.seconds, done.peak_bytes / 1e6

        return tuple(self.journal.once(f"{name}, watched", measure))

    def ours(self, layout: str, *options: object) -> Callable[[], float]:
        self.corpus[layout]  # Made now, and not in the middle of a round.
        return lambda: self.build(layout, *options).seconds

    def peer(self, name: str, layout: str) -> Callable[[], float]:
        corpus = self.corpus[layout]

        def seconds() -> float:
            python = self.python("ours" if name == "bare" else "peers")
            read_all(corpus)
            return run(python, HERE / "peer_build.py", name, corpus, self.scratch() / "out").seconds

        return seconds
