"""A step of the test's own, through every format."""

import dataclasses
import io
import json
import zipfile

import pyarrow as pa
import pytest

from corpora import read_texts, write
from layouts import parquet
from shardmill.pipelines.curation.steps import Steps, TakeText
from shardmill.pipelines.stages import prepare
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
        monkeypatch.setattr(prepare, "steps_for", lambda config, column: Steps([step, TakeText(column)]))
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


def test_a_steps_error_names_the_records_place_inside_an_archive(build_with, tmp_path):
    step = KeepLanguage("en", Skip(RecordStatus.MALFORMED, "not English"))
    with pytest.raises(SourceError, match=r"member inner\.jsonl, line 2: not English"):
        build_with(step, write(tmp_path / "a.zip", zipped()))
