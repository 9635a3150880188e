"""Measure shardmill against a bare script and other tools. Run nothing else meanwhile."""

import argparse
import os
from pathlib import Path

import build_suites
import chart
import headline
import loader_suites
from contenders import Bench
from journal import Journal
from measure import ROOT
from ratio import HEADER

SUITES = {
    suite.__name__: suite
    for suite in (
        *(headline.headline, headline.megatron),
        *(build_suites.speed, build_suites.build, build_suites.clean, build_suites.chat),
        *(build_suites.partitions, build_suites.tokens, build_suites.scale),
        *(loader_suites.loader, loader_suites.start, loader_suites.resume, loader_suites.mixtures),
    )
}
QUICK_SUITES = ("speed", "resume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="speed and resume, in this environment")
    parser.add_argument("--suite", action="append", choices=SUITES, help="by default, all")
    parser.add_argument("--rounds", type=int, help="by default 10 for speed, 5 for the rest, 3 with --quick")
    parser.add_argument("--slow-rounds", type=int, default=1, help="of the peers that take minutes each")
    parser.add_argument("--resume", action="store_true", help="go on with the run that was interrupted")
    parser.add_argument("--work", type=Path, default=ROOT / "build/bench", help="for all that is made")
    options = parser.parse_args()
    # The targets are for two cores. Every contender inherits this.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    work = options.work.absolute()
    journal, ratios = Journal(work / "runs", options.resume), []

    suites = options.suite or (QUICK_SUITES if options.quick else SUITES)
    print(HEADER, flush=True)
    for journal.suite in suites:
        rounds = options.rounds or (3 if options.quick else 10 if journal.suite == "speed" else 5)
        bench = Bench(work, journal, rounds, 0 if options.quick else options.slow_rounds, options.quick)
        for ratio in SUITES[journal.suite](bench):
            print(ratio, flush=True)
            ratios.append(ratio)
            (journal.folder / "table.md").write_text("\n".join([HEADER, *map(str, ratios), ""]))
    if {"build", "loader"} <= set(suites):
        (journal.folder / "speed.svg").write_text(chart.draw(ratios, bench.corpus.text_bytes()))
    print(f"\nThe table and every figure are in {journal.folder}")


if __name__ == "__main__":
    main()
