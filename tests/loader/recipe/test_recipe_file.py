"""Recipes in YAML, and what `shardmill plan` says of them."""

import collections
import json
import shutil

import pytest

from batches import steps
from corpora import run_cli, write
from shardmill.loader import ShardStream, plan_recipe
from shardmill.schemas import ConfigError

pytestmark = pytest.mark.usefixtures("in_months")

FINITE = """
data: [out/jan, out/feb]
repeats:
  out/jan/web/*/high: 3
  out/jan/code: 4e-1
  out/feb: 0
"""
STAGED = """
data: {out/jan/web: 0.9, out/jan/code: 0.1, out/feb: 0}
weight_schedule:
  9.6K: {"**/high": 1, out/feb: 1}
  1e9: {out/feb: 1}
max_tokens: 16K
max_repeats: 14
"""


@pytest.fixture
def recipe(tmp_path):
    return lambda text: write(tmp_path / "mix.yaml", text.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_the_same_as_the_arguments(tmp_path, encoding):
    file = write(tmp_path / "MIX.YML", FINITE.replace("\n", "\r\n").encode(encoding))
    repeats = {"out/jan/web/*/high": 3, "out/jan/code": 0.4, "out/feb": 0}
    assert steps(ShardStream(file, 4)) == steps(ShardStream(["out/jan", "out/feb"], 4, repeats=repeats))


def test_an_argument_replaces_the_files_limit_but_not_its_amounts(recipe):
    assert len(ShardStream(recipe(STAGED), 4, max_tokens=640)) == 10
    with pytest.raises(ConfigError, match="repeats is both here and an argument"):
        ShardStream(recipe(FINITE), 4, repeats={"out/feb": 1})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must have the key data"),
        ("- out/jan", "must have the key data"),
        ("data: out/jan\nrepeat: {out/jan: 2}", "has the key 'repeat'; a recipe has only data, repeats"),
        ("data: out/jan\nrepeats:\n  out/jan: 2\n  out/jan: 3", "given twice .* line 4"),
        ("data: out/jan\nrepeats:\n  **/high: 2", "line 3.* in quotes"),
        ("data: out/jan\nrepeats: {out/jan: 30%}", "repeats gives out/jan '30%'"),
        ("data: out/jan\nrepeats:\n  out/jan: 1:3", "repeats gives out/jan '1:3'"),
        ("data: out/jan\nrepeats: {out/jan: 03}", "repeats gives out/jan '03'"),
        ("data: out/jan\nrepeats: {out/jan: }", "repeats gives out/jan None"),
        ("data: out/jan\nrepeats: {2024: 2}", "has the key 2024"),
        ("data: out/jan\nrepeats: {out/mar: 2}", "repeats has out/mar"),
        ("data:\n- out/jan: 2", "data must be"),
        ("data: other.yaml", "cannot be part of another"),
        (
            "data: {out/jan: 1}\nweight_schedule: {1B: {out/jan: x}}",
            "weight_schedule at 1B gives out/jan 'x'",
        ),
        ("data: out/jan\nmax_tokens: 1.5", "max_tokens is 1.5"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("data: [https://host/a?key=secret\n  b: c: d", "not valid YAML(?!.*secret)"),
    ],
)
def test_an_error_names_the_file_and_the_key(recipe, text, cause):
    with pytest.raises(ConfigError, match=rf"mix\.yaml.*{cause}"):
        ShardStream(recipe(text), 4)


def delivered(file):
    loader = ShardStream(file, 1, with_ids=True)
    return [loader.source_names[batch["source_ids"][0]] for batch in loader]


def assert_planned(sources, names, slack):
    counts = collections.Counter(names)
    assert counts.keys() <= {source["name"] for source in sources}
    for source in sources:
        for rows in (source["passes"] * source["rows"], source["share"] * len(names), source["tokens"] / 16):
            assert rows == pytest.approx(counts[source["name"]], abs=slack)


@pytest.mark.parametrize(("text", "slack"), [(FINITE, 1e-9), (f"{FINITE}max_tokens: 6000", 2), (STAGED, 2)])
def test_the_plan_is_what_the_loader_delivers(recipe, text, slack):
    plan, names = json.loads(run_cli("plan", recipe(text), "--json").stdout), delivered(recipe(text))
    assert_planned(plan["sources"], names, slack)
    assert len(plan["stages"]) == (3 if text == STAGED else 0)
    for stage in plan["stages"]:
        assert_planned(
            stage["sources"], names[stage["start_tokens"] // 16 : stage["stop_tokens"] // 16], slack
        )


def test_the_plan_is_a_tree_and_needs_only_the_manifest(months, tmp_path, monkeypatch):
    (tmp_path / "out/jan").mkdir(parents=True)
    shutil.copy(months / "out/jan/manifest.json", tmp_path / "out/jan")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "mix.yaml", b"data: out/jan\nrepeats: {out/jan/web/*/high: 3}\nmax_repeats: 2")
    done = run_cli("plan", "mix.yaml")
    assert done.stdout.splitlines()[2:] == [
        "One epoch, of 2,960 tokens:",
        "  Source        Has  Tokens    Share  Passes",
        "  out/jan/    2,000   2,960  100.00%    1.48",
        "    code/py     400     400   13.51%    1.00",
        "    web/      1,600   2,560   86.49%    1.60",
        "      art/      640     960   32.43%    1.50",
        "        high    160     480   16.22%    3.00",
        "        low     480     480   16.22%    1.00",
        "      news/     960   1,600   54.05%    1.67",
        "        high    320     960   32.43%    3.00",
        "        low     640     640   21.62%    1.00",
    ]
    assert done.returncode == 1
    assert "mix.yaml: max_repeats is 2" in done.stderr


def test_a_plan_from_a_state_counts_what_the_run_has_had(recipe, tmp_path):
    first = ShardStream("out/jan", 1, repeats={"out/jan/code": 2})
    first.skip(100)
    state = write(tmp_path / "state.json", json.dumps(first.state_dict()).encode())
    file = recipe("data: {out/jan: 1, out/feb: 1}\nmax_tokens: 3200")
    resumed = ShardStream(file, 1)
    resumed.load_state_dict(first.state_dict(), allow_source_change=True)
    resumed.skip(100)
    plan = json.loads(run_cli("plan", file, "--state", state, "--json").stdout)
    assert {each["name"]: each["passes"] for each in plan["sources"]} == pytest.approx(
        resumed.passes(), abs=0.1
    )


def test_a_weighted_plan_without_an_end_is_of_one_epoch():
    plan = plan_recipe({"out/jan/code": 1, "out/feb": 3})
    assert [(each.share, each.passes) for each in plan.sources] == [(0.25, 0.4), (0.75, 2)]
