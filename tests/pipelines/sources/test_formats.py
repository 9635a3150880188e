import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpora import jsonl, make_texts, write
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.sources import files, lines
from shardmill.pipelines.sources.streams import zstd
from shardmill.schemas import SourceError

TEXTS = make_texts(300)


def parquet(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def read(path, **options):
    return list(LocalLineTextSource(path, **options).iter_texts())


def read_in_pieces(path, task_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "task_size", lambda size: task_bytes)
        tasks = list(LocalLineTextSource(path).listing().tasks)
    return len(tasks), [
        record for task in tasks for piece in task for record in piece.records(lambda size: None)
    ]


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


SAME_TEXTS = {
    "plain.jsonl": jsonl(TEXTS),
    "c4.json.gz": gzip.compress(jsonl(TEXTS)),
    "members.jsonl.gz": gzip.compress(jsonl(TEXTS[:9])) + gzip.compress(jsonl(TEXTS[9:])),
    "head.json.gz.dedup.classifier.jsonl.zst": zstd.compress(jsonl(TEXTS)),
    "frames.jsonl.zst": zstd.compress(jsonl(TEXTS[:9])) + zstd.compress(jsonl(TEXTS[9:])),
    "long.jsonl.zst": long_window(jsonl(TEXTS)),
    "bom.jsonl": b"\xef\xbb\xbf" + jsonl(TEXTS),
    "crlf.jsonl": jsonl(TEXTS).replace(b"\n", b"\r\n"),
    "cr.jsonl": jsonl(TEXTS).replace(b"\n", b"\r"),
    "blank lines [2].jsonl": b"\n" + jsonl(TEXTS).replace(b"\n", b"\n\n"),
    "no-last-newline.jsonl": jsonl(TEXTS)[:-1],
    "UPPER.JSONL": jsonl(TEXTS, "TEXT"),
    "meta-changes.jsonl": "\n".join(
        json.dumps({"meta": [{"a": n}, "b", float("nan"), None][n // 75], "text": text})
        for n, text in enumerate(TEXTS)
    ).encode(),
    "plain.parquet": parquet({"id": range(300), "text": TEXTS}, row_group_size=70),
    "upper.parquet": parquet({"Text": pa.array(TEXTS, pa.large_string())}),
    "binary.parquet": parquet({"text": [text.encode() for text in TEXTS]}),
    "dictionary.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
}


@pytest.mark.parametrize("name", SAME_TEXTS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    assert read(write(tmp_path / name, SAME_TEXTS[name])) == TEXTS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_is_a_document_per_line_or_per_file(tmp_path, end):
    path = write(tmp_path / "a.txt", f"\ufeffone{end}{end} {end}two\u2028\x0c".encode())
    assert read(path) == ["one", " ", "two\u2028\x0c"]
    assert read(path, text_unit="file") == ["one\n\n \ntwo\u2028\x0c"]


@given(st.text("ab\n\r", min_size=1, max_size=60), st.integers(1, 20))
def test_cutting_a_file_keeps_every_line_once(tmp_path_factory, text, task_bytes):
    path = write(tmp_path_factory.mktemp("cut") / "a.txt", text.encode())
    _, records = read_in_pieces(path, task_bytes)
    assert [line for _, line in records] == text.splitlines()
    assert records == read_in_pieces(path, 1000)[1]


@pytest.mark.parametrize(("name", "tasks"), [("plain.parquet", 5), ("c4.json.gz", 1)])
def test_parquet_is_cut_by_row_groups_and_an_archive_is_not_cut(tmp_path, name, tasks):
    path = write(tmp_path / name, SAME_TEXTS[name])
    assert read_in_pieces(path, 100) == (tasks, read_in_pieces(path, 10**9)[1])


def flip(data):
    return data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]


BROKEN = {
    "half.jsonl.gz": (SAME_TEXTS["c4.json.gz"][:3000], r"line \d+: the archive is cut short"),
    "half.jsonl.zst": (zstd.compress(jsonl(TEXTS))[:3000], r"line \d+: the archive is cut short"),
    "trailer.jsonl.gz": (SAME_TEXTS["c4.json.gz"][:-4], "the archive is cut short"),
    "flipped.jsonl.gz": (flip(SAME_TEXTS["c4.json.gz"]), "damaged|mend"),
    "plain.jsonl.zst": (jsonl(TEXTS), "not a .zst file"),
    "half.parquet": (SAME_TEXTS["plain.parquet"][:3000], "cut short.*fetch it again"),
    "half.jsonl": (jsonl(TEXTS[:3])[:-9], "line 3: this is not one whole JSON object"),
    "two.jsonl": (b'{"text": "a"}{"text": "b"}\n', "line 1: .*Extra data"),
    "deep.jsonl": (b'{"a": ' + b"[" * 10**5, "line 1"),
    "string.jsonl": (b'"just text"\n', "line 1: expected an object"),
    "number.jsonl": (b'{"text": "a"}\n{"text": 7}\n', "line 2: 'text' holds a value of type int"),
    "number.parquet": (parquet({"text": [None, 7]}), "row 2: 'text' holds a value of type int"),
    "latin.txt": ("ok\ncafé\n".encode("latin-1"), "line 2: .*UTF-8"),
    "latin.jsonl": ('{"text": "café"}'.encode("latin-1"), "line 1: .*UTF-8"),
    "twins.jsonl": (b'{"Text": "a", "TEXT": "b"}\n', "could all be 'text'"),
    "unknown.dat": (b"", "does not tell its format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name):
    data, cause = BROKEN[name]
    with pytest.raises(SourceError, match=cause) as caught:
        read(write(tmp_path / name, data))
    assert name in str(caught.value)


@pytest.mark.parametrize("text_unit", ["line", "file"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, text_unit):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(SourceError, match="a record is limited to"):
        read(write(tmp_path / "bomb.txt.gz", gzip.compress(b"a" * 10**6)), text_unit=text_unit)


def test_a_file_that_changes_after_it_was_listed_is_refused(source):
    listed = LocalLineTextSource(source)
    source.write_bytes(source.read_bytes() * 2)
    with pytest.raises(SourceError, match="changed during the build"):
        list(listed.iter_texts())
