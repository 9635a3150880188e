"""`_corpus`, `_file`, and the columns of folders such as `lang=en/`."""

import gzip
import shutil

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from cleaning import write_records
from corpora import jsonl, read_texts, write
from shardmill.schemas import ConfigError


def test_each_way_to_name_a_corpus_gives_its_name_and_its_files(stages, site, tmp_path, out):
    for path in (
        "web/deep/a.jsonl",
        "v1.1/b.jsonl",
        "spark.parquet/c.jsonl",
        "globbed/x/d.jsonl",
        "packed/in/e.jsonl",
    ):
        write(tmp_path / path, jsonl(["."]))
    write(tmp_path / "wiki.de.jsonl.gz", gzip.compress(jsonl(["."])))
    archive = shutil.make_archive(tmp_path / "books", "gztar", tmp_path / "packed")
    named = [
        tmp_path / name for name in ("web/", "v1.1", "spark.parquet", "globbed/*/*.jsonl", "wiki.de.jsonl.gz")
    ]
    sources = [*named, archive, site.put("files/far.jsonl", jsonl(["."])) + "?secret"]
    stages.run(sources, out, template="{{ _corpus }} {{ _file }}")
    assert read_texts(out) == [
        *(
            "web deep/a.jsonl",
            "v1.1 b.jsonl",
            "spark c.jsonl",
            "globbed x/d.jsonl",
            "wiki.de wiki.de.jsonl.gz",
        ),
        *("books in/e.jsonl", "far far.jsonl"),
    ]


def test_a_name_that_tells_no_corpus_from_another_is_refused(stages, tmp_path, out):
    names = ("web", "code")
    for name in names:
        write(tmp_path / name / "data/a.jsonl", jsonl([name]))
    with pytest.raises(ConfigError, match="it is 'data' for each of"):
        stages.run([tmp_path / name / "data" for name in names], out, partition_by="{{ _corpus }}")
    stages.run([tmp_path / name for name in names], out, template="{{ _corpus }}", include="data/**")
    assert read_texts(out) == list(names)


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("where", "reference"),
    [
        ("year >= 10", ds.field("year") >= 10),
        ("year in [9, 11]", ds.field("year").isin([9, 11])),
        ("year == '9'", ds.field("year") == 9),
        ("Lang == 'a/b c'", ds.field("lang") == "a/b c"),
        ("lang != 'en'", ds.field("lang") != "en"),
        ("lang is none", ds.field("lang").is_null()),
    ],
)
def test_folders_are_columns_as_pyarrow_reads_them(stages, tmp_path, out, format, where, reference):
    rows = [
        {"lang": lang, "year": year, "text": f"{lang} {year}"}
        for lang in ("en", "a/b c", None)
        for year in (9, 10, 11)
    ]
    options = {"format": format, "partitioning": ["lang", "year"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.Table.from_pylist(rows), tmp_path / "in", **options)
    stages.run(tmp_path / "in", out, where=where, template="{{ year }}: {{ text }}")
    expected = ds.dataset(tmp_path / "in", format=format, partitioning="hive").to_table(filter=reference)
    assert sorted(read_texts(out)) == sorted(f"{row['year']}: {row['text']}" for row in expected.to_pylist())


def test_a_records_own_column_comes_before_a_folders_also_one_above_the_argument(stages, tmp_path, out):
    records = [{"text": "a", "lang": "de", "_file": "mine"}, {"text": "b"}]
    source = write_records(tmp_path / "lang=en/web/a.jsonl", records)
    stages.run(source.parent, out, template="{{ lang }} {{ _file }}", transform=lambda record: record)
    assert read_texts(out) == ["de a.jsonl", "en a.jsonl"]


def test_the_same_file_under_another_name_takes_no_tokens_of_the_first(stages, tmp_path):
    write(tmp_path / "web/a.jsonl", jsonl(["."]))
    (tmp_path / "code").symlink_to("web")
    for name in ("web", "code"):
        stages.run(
            tmp_path / name, tmp_path / f"{name}.out", template="{{ _corpus }}", cache_dir=tmp_path / "cache"
        )
        assert read_texts(tmp_path / f"{name}.out") == [name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lab/web", "web data/en/a.jsonl"),
        ("lab/web/data/*/*", "data en/a.jsonl"),
        ("lab/web/data/en/a.jsonl", "a a.jsonl"),
    ],
)
def test_on_the_hub_they_follow_the_argument_too(hub, stages, out, name, expected):
    hub.repos["lab/web"] = {"data/en/a.jsonl": jsonl(["."])}
    stages.run([], out, dataset_name=name, template="{{ _corpus }} {{ _file }}")
    assert read_texts(out) == [expected]
