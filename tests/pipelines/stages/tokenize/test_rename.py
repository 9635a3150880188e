import gzip

import numpy as np
import pyarrow as pa
import pytest

from corpora import jsonl, make_texts, snapshot, write
from shardmill.schemas.hashing import mix, unmix
from stages import shrink


def test_unmix_undoes_mix():
    values = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)
    assert (unmix(mix(values)) == values).all()


@pytest.mark.parametrize("settings", [{}, {"dedup": "near"}, {"shuffle": False}])
def test_a_second_corpus_with_the_same_file_names_reuses_the_firsts_tokens(
    stages, tmp_path, monkeypatch, settings
):
    shrink(monkeypatch, task_bytes=3000)
    web, crawl, cache = tmp_path / "web", tmp_path / "crawl2", {"cache_dir": tmp_path / "cache"}
    write(web / "part-0.jsonl", jsonl(make_texts(60, seed=1)))
    write(web / "part-1.jsonl.gz", gzip.compress(jsonl(make_texts(30, seed=2))))
    write(web / "part-2.jsonl", b"")
    write(crawl / "part-0.jsonl", jsonl(make_texts(20, seed=3)))
    stages.run(web, tmp_path / "one", **cache, **settings)

    assert stages.run([web, crawl], tmp_path / "two", **cache, **settings).reused_documents == 90
    names = pa.ipc.open_stream((tmp_path / "two/sources.arrow").read_bytes()).read_all().column(0)
    assert [name.partition("/")[0] for name in names.to_pylist()] == ["web", "web", "web", "crawl2"]
    stages.run([web, crawl], tmp_path / "fresh", **settings)
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "fresh")

    assert stages.run(web, tmp_path / "back", **cache, **settings).reused_documents == 90
    assert snapshot(tmp_path / "back") == snapshot(tmp_path / "one")
