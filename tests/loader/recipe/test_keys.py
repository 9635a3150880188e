"""Which sources a recipe's paths, folders and globs stand for."""

import collections
import itertools
import shutil

import pytest

from batches import steps
from corpora import snapshot
from shardmill.loader import ShardStream
from shardmill.schemas import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("in_months")


def counts(data, count=None, **options):
    loader = ShardStream(data, 1, with_ids=True, **options)
    names = (loader.source_names[batch["source_ids"][0]] for batch in itertools.islice(loader, count))
    return collections.Counter(name.removeprefix("out/").removeprefix("jan/") for name in names)


def test_a_dataset_stands_for_all_its_partitions():
    loader = ShardStream(["out/jan/", "out/feb"], 4)
    below = ["code/py", "web/art/high", "web/art/low", "web/news/high", "web/news/low"]
    assert loader.source_names == [*(f"out/jan/{name}" for name in below), "out/feb"] == list(loader.passes())
    assert sorted(itertools.chain(*steps(loader))) == [*range(125), *range(1000, 1015)]


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [
        ({"out/jan/web/*/high": 3, "out/jan/code": 0.4}, [30, 30, 60, 40, 10, 15]),
        ({"out/jan/web": 0, "./out/jan/web/art/": 2}, [20, 60, 0, 0, 25, 15]),
        ({"out/jan/web/art": 2, "out/jan/web": 0}, [0, 0, 0, 0, 25, 15]),
        ({"out": 2, "**/low": 0.1}, [20, 3, 40, 4, 50, 30]),
        ({"out/[f]e?": 2, "out/**/n*/high": 0}, [10, 30, 0, 40, 25, 30]),
    ],
)
def test_the_last_key_of_repeats_that_matches_wins(repeats, expected):
    found = counts(["out/jan", "out/feb"], repeats=repeats)
    names = ["web/art/high", "web/art/low", "web/news/high", "web/news/low", "code/py", "feb"]
    assert [found[name] for name in names] == expected


def test_a_weight_is_shared_by_rows_and_weights_that_overlap_add_up():
    data = {"out/jan/web": 5, "out/*/web/*/high": 3, "out/feb": 2}
    expected = {
        "web/art/high": 150,
        "web/art/low": 150,
        "web/news/high": 300,
        "web/news/low": 200,
        "feb": 200,
    }
    assert counts(data, 1000) == pytest.approx(expected, abs=2)
    found = counts(data, 100, weight_schedule={16 * 30: {"**/low": 1}})
    assert (found["web/art/low"], found["web/news/low"]) == pytest.approx((4.5 + 30, 6 + 40), abs=2)


def test_a_glob_in_data_finds_datasets_and_partitions():
    assert counts("out/*") == counts(["out/feb", "out/jan"])
    assert counts("out/jan/*/*/high") == {"web/art/high": 10, "web/news/high": 20}


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (
            "out/jan",
            {"repeats": {"out/jan/*/high": 2}},
            r"repeats has out/jan/\*/high, which matches nothing",
        ),
        ("out/jan", {"repeats": {"out/jan/we": 2}}, "out/jan/we, .* out/jan/code/py, .* and 2 more"),
        ("out/jan/web", {"repeats": {"out/jan/code": 2}}, "matches nothing"),
        ({"out/jan/x*": 1}, {}, r"data has out/jan/x\*, which matches no"),
        (["out/jan", "out/jan/web/art"], {}, "out/jan/web/art/high, in out/jan and in out/jan/web/art"),
        ({"out/jan": 1, "out/jan/code": 0}, {}, "out/jan/code a weight of 0, but another key"),
        ({"out/jan": 1}, {"repeats": {"out/jan": 2}}, "choose one"),
        ("out/jan", {"repeats": {"out/jan": -1}}, "gives out/jan -1"),
        ("out/jan", {"repeats": {"out/jan": 0}}, "no rows"),
        ("out/jan", {"repeats": {"out/jan": 1e30}}, "too many rows"),
        ("out/jan", {"repeats": [3, 1]}, "must be a dict"),
        ("out/jan", {"max_tokens": "many"}, "max_tokens is 'many'"),
        ("out/jan", {"max_repeats": 0}, "above 0"),
        ({"out/jan", "out/feb"}, {}, "a list of them"),
        ("out/**/high", {}, "which is no dataset"),
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(data, options, cause):
    with pytest.raises(ConfigError, match=cause):
        ShardStream(data, 1, **options)


def test_a_glob_does_not_pass_over_an_unfinished_build_and_a_real_name_is_no_glob(months, tmp_path):
    shutil.copytree(months / "out/feb", tmp_path / "run[1]/feb")
    (tmp_path / "run[1]/mar").mkdir()
    assert sum(counts(tmp_path / "run[1]/feb", repeats={tmp_path / "run[1]": 2}).values()) == 30
    with pytest.raises(DatasetError, match="mar is no dataset, or its build did not finish"):
        ShardStream(tmp_path / "run[1]/*", 1)


def test_remote_partitions_share_a_manifest_and_their_names_keep_no_secret(months, site, tmp_path):
    for path, content in snapshot(months / "out/jan").items():
        site.put(f"jan/{path}", content)
    url, options = f"{site.cdn}/jan", {"cache_dir": tmp_path, "seed": 3}
    remote = ShardStream(f"{url}?key=secret", 4, repeats={f"{url}/web/*/high": 3}, **options)
    assert steps(remote) == steps(ShardStream("out/jan", 4, repeats={"**/high": 3}, seed=3))
    assert remote.source_names[0] == f"{url}/code/py"
    assert len(site.asked("manifest.json")) == 1

    ShardStream([f"{name}?key=secret" for name in remote.source_names], 4, **options)
    assert len(site.asked("manifest.json")) == 1 + 3  # The first one's pointer, and the top's twice.
