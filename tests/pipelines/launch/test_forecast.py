import gzip
import json

import pytest

from corpora import ROOT, jsonl, make_texts, run_cli, write
from layouts import parquet
from shardmill.pipelines.launch.forecast import estimate, make_forecast
from shardmill.pipelines.parts import corpus, merging
from shardmill.schemas.quantities import format_size
from shardmill.schemas.settings import Settings
from stages import force_merging, shrink

CORPORA = {
    "C4": (365 * 10**6, 175 * 10**9, 1024),
    "RedPajama": (930 * 10**6, 1200 * 10**9, 6000),
    "15 trillion tokens": (22 * 10**9, 15 * 10**12, 200_000),
}


def table_row(name):
    documents, tokens, tasks = CORPORA[name]
    plan = estimate(documents, tokens, tasks, Settings(), "uint16", merging.OBJECT_FAN_IN, copies=True)
    cells = [
        f"{documents / 1e6:,.0f}M",
        f"{tokens / 1e9:,.0f}B",
        f"{tasks:,}",
        f"{plan.shards:,}",
        plan.merge_rounds,
    ]
    cells += [format_size(plan.dataset_bytes), format_size(plan.peak_bytes)]
    return f"| {name} | {' | '.join(map(str, cells))} |"


@pytest.mark.parametrize("name", CORPORA)
def test_the_manual_has_the_planners_figures(name):
    assert table_row(name) in (ROOT / "docs/scale.md").read_text()


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, texts):
    write(tmp_path / "in/a.jsonl.gz", gzip.compress(jsonl(texts)))
    write(tmp_path / "in/b.parquet", parquet({"text": texts, "other": texts}))
    done = run_cli(
        "build", tmp_path / "in", "--out", tmp_path / "out", "--tokenizer=bytes", "--dry-run", "--json"
    )
    plan = json.loads(done.stdout)
    assert (plan["files"], plan["tasks"], plan["estimate"]["documents"]) == (2, 2, 400)
    assert plan["estimate"]["tokens"] == 2 * sum(len(text.encode()) + 1 for text in texts)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_estimates_are_near_what_a_build_does(stages, tmp_path, out, monkeypatch):
    shrink(monkeypatch, 10**4, 4 * 10**4, 1)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 10**4)
    force_merging(monkeypatch, 10)
    source = write(tmp_path / "a.jsonl", jsonl(make_texts(3000)))
    context, opened = stages.prepare(source, tmp_path / "plan", num_shards=30)
    plan = make_forecast(context, opened.listing, str(stages.folder)).estimate

    built = stages.run(source, out, num_shards=30)
    assert plan.merge_rounds == built.merge_rounds == 2
    assert plan.tokens == pytest.approx(built.manifest.counts.tokens, rel=0.1)
    assert plan.dataset_bytes == pytest.approx(sum(file.size for file in built.manifest.files()), rel=0.15)
