"""A step of the test's own, through every format."""

import dataclasses
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpora import read_texts, write
from layouts import parquet
from shardmill.pipelines.curation.steps import Steps, TakeText
from shardmill.pipelines.launch import prepare
from shardmill.schemas import SourceError
from shardmill.schemas.records import EMPTY, RecordStatus, Skip

RECORDS = [{"text": "a", "lang": "en", "n": 1}, {"text": "b", "lang": "de", "n": 2}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
TABLE = pa.Table.from_pylist(RECORDS)


def arrow():
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, TABLE.schema) as writer:
        writer.write_table(TABLE)
    return sink.getvalue()


def zipped():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("inner.jsonl", LINES)
    return sink.getvalue()


FILES = {
    "a.jsonl": LINES,
    "cased.jsonl": LINES.replace(b"lang", b"Lang"),
    "array.json": json.dumps(RECORDS).encode(),
    "wrapped.json": json.dumps({"data": RECORDS}).encode(),
    "a.csv": b"n,lang,text\n1,en,a\n2,de,b\n",
    "a.parquet": parquet(TABLE.to_pydict()),
    "a.arrow": arrow(),
    "a.zip": zipped(),
}


@dataclasses.dataclass(frozen=True)
class KeepLanguage:
    fingerprint: str
    otherwise: Skip = EMPTY
    columns = ("lang",)

    def __call__(self, fields):
        assert fields.keys() == {"text", "lang"}
        if isinstance(fields["lang"], Skip):
            return fields["lang"]
        return fields if fields["lang"] == self.fingerprint else self.otherwise


@pytest.fixture
def build_with(stages, tmp_path, monkeypatch):
    def build(step, source):
        monkeypatch.setattr(
            prepare, "steps_for", lambda config, kind, column, *_: (Steps([step, TakeText(column)]), [])
        )
        stages.run(source, tmp_path / step.fingerprint, cache_dir=tmp_path / "cache")
        return read_texts(tmp_path / step.fingerprint)

    return build


@pytest.mark.parametrize("name", FILES)
def test_a_step_gets_only_the_columns_that_steps_name_and_its_fingerprint_keys_the_cache(
    build_with, tmp_path, name
):
    source = write(tmp_path / name, FILES[name])
    assert [build_with(KeepLanguage(language), source) for language in ("en", "de")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("name", "data"), [("a.txt", b"a\n"), ("a.csv", b"text\na\n"), ("a.parquet", parquet({"text": ["a"]}))]
)
def test_a_column_that_a_record_lacks_says_which_there_are(build_with, tmp_path, name, data):
    with pytest.raises(SourceError, match="no column 'lang'; the columns found are 'text'"):
        build_with(KeepLanguage("en"), write(tmp_path / name, data))


@pytest.mark.parametrize("name", FILES)
def test_where_template_and_transform_work_on_every_format(stages, tmp_path, name):
    source = write(tmp_path / name, FILES[name])
    stages.run(source, tmp_path / "a", where="n | int > 1", template=r"{{ lang }}\n{{ text }}")
    stages.run(source, tmp_path / "b", transform=lambda record: {"text": f"{len(record)} {record['n']}"})
    assert (read_texts(tmp_path / "a"), read_texts(tmp_path / "b")) == (["de\nb"], ["3 1", "3 2"])


QA = [{"q": "Why, oh, why?", "a": "So."}, {"q": "How?", "a": "Thus."}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", "".join(json.dumps(each) + "\n" for each in QA).encode()),
        ("a.json", json.dumps({"version": 1, "data": QA}).encode()),
        ("a.csv", b"An export\r\n\r\nq;a\r\nWhy, oh, why?;So.\r\n\r\nHow?;Thus.\r\n"),
        ("a.tsv", b"q\ta\nWhy, oh, why?\tSo.\nHow?\tThus.\n"),
        ("a.parquet", parquet(pa.Table.from_pylist(QA).to_pydict())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_need_no_text_column_if_a_step_makes_the_text(stages, tmp_path, name, data):
    source = write(tmp_path / name, data)
    stages.run(source, tmp_path / "a", template="{{ q }} {{ a }}")
    stages.run(source, tmp_path / "b", transform=lambda record: {"text": f"{record['q']} {record['a']}"})
    assert read_texts(tmp_path / "a") == read_texts(tmp_path / "b") == ["Why, oh, why? So.", "How? Thus."]


def test_only_the_named_columns_of_parquet_are_read(stages, tmp_path, out):
    data = parquet(
        {"meta": [{"lang": "en", "n": 1}], "unread": ["x" * 99], "text": ["a"]}, compression="none"
    )
    at = pq.ParquetFile(io.BytesIO(data)).metadata.row_group(0).column(2).dictionary_page_offset
    source = write(tmp_path / "a.parquet", data[:at] + b"\xff" * 20 + data[at + 20 :])
    stages.run(source, out, where=["meta.lang == 'en'", "meta | length == 2"])
    assert read_texts(out) == ["a"]
    with pytest.raises(SourceError, match="damaged"):
        stages.run(source, tmp_path / "other", where="unread")


def test_a_steps_error_names_the_records_place_inside_an_archive(build_with, tmp_path):
    step = KeepLanguage("en", Skip(RecordStatus.MALFORMED, "not English"))
    with pytest.raises(SourceError, match=r"member inner\.jsonl, line 2: not English"):
        build_with(step, write(tmp_path / "a.zip", zipped()))
