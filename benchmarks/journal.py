"""Every figure of a run, stored as soon as it is measured, so that an interruption loses none."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, runs: Path, resume: bool) -> None:
        """Each run has a folder in `runs`. With `resume`, the latest goes on."""
        earlier = sorted(runs.glob("*")) if resume else []
        self.folder = earlier[-1] if earlier else runs / time.strftime("%Y%m%d-%H%M%S")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._path, self.suite = self.folder / "figures.jsonl", ""
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._figures = dict(map(json.loads, lines))

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        """What `measure` gives, unless this run has measured that already."""
        key = f"{self.suite}, {name}"
        if key not in self._figures:
            self._figures[key] = measure()
            with self._path.open("a") as file:
                file.write(json.dumps([key, self._figures[key]]) + "\n")
            print(f"  {key}: {self._figures[key]!s:.60}", file=sys.stderr)
        return self._figures[key]

    def in_turn(
        self, contenders: Mapping[str, Callable[[], float]], rounds: int, fewer: Mapping[str, int] = {}
    ) -> dict[str, float]:
        """Each one's median. Times drift, so every round has them all, but for those with `fewer` rounds."""
        results: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(rounds):
            for name, contender in contenders.items():
                if number < fewer.get(name, rounds):
                    results[name].append(self.once(f"round {number + 1}, {name}", contender))
        return {name: statistics.median(values) for name, values in results.items() if values}
