"""Measure shardmill against a bare script and other tools. Run nothing else meanwhile."""

import argparse
import os
from pathlib import Path

import chart
from measure import ROOT
from suites import Bench

SUITES = ("build", "clean", "chat", "scale", "loader", "start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--slow-rounds", type=int, default=3, help="of datatrove's and datasets' builds, minutes each"
    )
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build/bench", help="for corpora and environments"
    )
    options = parser.parse_args()
    # The targets are for two cores. Every contender inherits this.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    bench = Bench(options.work.absolute(), options.rounds, options.slow_rounds)

    suites, ratios = options.suite or SUITES, []
    print("| What | Medians | Ratio | Target | |\n|---|---|---|---|---|")
    for each in (ratio for suite in suites for ratio in getattr(bench, suite)()):
        digits = 2 if each.unit == "s" else 0
        medians = f"{each.top:,.{digits}f} / {each.bottom:,.{digits}f} {each.unit}"
        print(f"| {each.what} | {medians} | {each.value:.2f} | {each.target} | {each.verdict} |", flush=True)
        ratios.append(each)
    if {"build", "loader"} <= set(suites):
        (bench.work / "speed.svg").write_text(chart.draw(ratios, bench.corpus.text_bytes()))


if __name__ == "__main__":
    main()
