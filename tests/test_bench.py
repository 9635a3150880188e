import itertools

import pytest

import planner
from journal import Journal


def test_an_interrupted_run_keeps_its_figures_and_goes_on(tmp_path):
    figures = iter([1.0, 10.0, 2.0])
    with pytest.raises(StopIteration):
        Journal(tmp_path, resume=False).in_turn(dict.fromkeys("ab", lambda: next(figures)), rounds=3)
    figures = itertools.count(20.0)
    medians = Journal(tmp_path, resume=True).in_turn(dict.fromkeys("ab", lambda: next(figures)), rounds=3)
    assert (medians, next(figures)) == ({"a": 2.0, "b": 20.0}, 23.0)


@pytest.mark.parametrize("partitions", [0, 30])
def test_the_planner_benchmark_runs_the_jobs_own_stages(tmp_path, partitions):
    figures = planner.measure(600 * planner.PART_TOKENS, str(tmp_path), partitions)
    assert figures["tokens"] == 600 * planner.PART_TOKENS
    assert figures["tasks"]["Merge"]
    assert figures["most_parts_read"] <= 128
