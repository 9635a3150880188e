import bz2
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpora import jsonl, make_texts, write
from layouts import parquet
from shardmill.pipelines import LocalLineTextSource, events
from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.sources.formats import json_scanner, lines
from shardmill.pipelines.sources.formats.streams import zstd
from shardmill.schemas import SourceError

TEXTS = make_texts(300)
RECORDS = [{"n": 1e-5, "ok": True, "text": text} for text in TEXTS]


def arrow(new_writer, columns, **options):
    sink, table = io.BytesIO(), pa.table(columns)
    with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 70)
    return sink.getvalue()


def read(path, **options):
    return list(LocalLineTextSource(path, **options).iter_texts())


def read_in_pieces(path, task_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.pipelines.sources.tasks.piece_size", lambda file: task_bytes)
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
    "a.jsonl.xz": lzma.compress(jsonl(TEXTS[:-1])) + bytes(4) + lzma.compress(jsonl(TEXTS[-1:])),
    "a.jsonl.bz2": bz2.compress(jsonl(TEXTS[:9])) + bz2.compress(jsonl(TEXTS[9:])),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json": b"\xef\xbb\xbf\r\n" + json.dumps([None, *RECORDS], indent=2, ensure_ascii=False).encode(),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "lines.json": jsonl(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "tags": [{"a": 1}], "data": RECORDS}).encode(),
    "wrapped pretty.json": json.dumps({"data": RECORDS, "n": 300}, indent=1).encode(),
    "wrapped twice.json.gz": gzip.compress(json.dumps({"a": {"rows": RECORDS}}, indent="\t").encode()),
    "wrapped lines.json": b'{"data": [\n' + b",\n".join(jsonl(TEXTS).splitlines()) + b"\n]}\n",
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "stream.arrow": arrow(pa.ipc.new_stream, {"text": TEXTS}),
    "file.feather": arrow(pa.ipc.new_file, {"text": TEXTS}, compression="zstd"),
    "pandas.parquet.gzip": parquet({"text": TEXTS}, compression="gzip"),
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


@pytest.mark.parametrize(("name", "tasks"), [("plain.parquet", 4), ("c4.json.gz", 1)])
def test_parquet_is_cut_by_row_groups_and_an_archive_is_not_cut(tmp_path, name, tasks):
    path = write(tmp_path / name, SAME_TEXTS[name])
    assert read_in_pieces(path, len(SAME_TEXTS[name]) // 4 + 1) == (tasks, read_in_pieces(path, 10**9)[1])


@pytest.mark.parametrize("size", [1, 7, 100])
def test_an_array_reads_the_same_in_blocks_of_any_size(tmp_path, monkeypatch, size):
    monkeypatch.setattr(json_scanner, "BUFFER_BYTES", size)
    assert read(write(tmp_path / "a.json", SAME_TEXTS["pretty.json"])) == TEXTS


@pytest.mark.parametrize(("name", "tasks"), [("array.json", 1), ("lines.json", 3)])
def test_json_is_cut_only_if_it_is_lines(tmp_path, name, tasks):
    count, records = read_in_pieces(write(tmp_path / name, SAME_TEXTS[name]), len(SAME_TEXTS[name]) // 3 + 1)
    assert (count, [text for _, text in records]) == (tasks, TEXTS)


NESTED = [{"doc": {"Body": "a", "id": 1}}, {"doc": None}, {"doc": {"Body": "b", "id": 2}}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, NESTED)).encode()),
        ("flat.jsonl", jsonl("ab", "doc.body")),
        ("a.parquet", parquet(pa.Table.from_pylist(NESTED))),
        ("flat.parquet", parquet({"doc.body": ["a", "b"]})),
        ("a.arrow", arrow(pa.ipc.new_stream, pa.Table.from_pylist(NESTED))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dot_names_a_nested_column(tmp_path, name, data):
    assert read(write(tmp_path / name, data), text_column="doc.body") == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "café\r\n€"), ("a.csv", "text\ncafé\n€"), ("a.json", '[{"text":"café"},{"text":"€"}]')],
)
def test_another_encoding_is_read_when_it_is_named(tmp_path, name, text, encoding):
    assert read(write(tmp_path / name, text.encode(encoding)), encoding=encoding) == ["café", "€"]


def test_a_byte_that_the_named_encoding_lacks_is_an_error_on_its_line(tmp_path):
    with pytest.raises(SourceError, match="line 2"):
        read(write(tmp_path / "a.txt", b"a\n\x81\n"), encoding="cp1252")


def test_an_endless_item_of_an_array_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_scanner, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(SourceError, match="a record is limited to"):
        read(write(tmp_path / "a.json", b'[{"text": "' + b"a" * 10**6))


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
    "half.jsonl.xz": (SAME_TEXTS["a.jsonl.xz"][:3000], "cut short"),
    "half.jsonl.bz2": (SAME_TEXTS["a.jsonl.bz2"][:3000], "cut short"),
    "second.jsonl.bz2": (bz2.compress(jsonl("a")) + b"BZh9 and no more of it", "damaged"),
    "footless.arrow": (SAME_TEXTS["file.feather"][:-10], "cut short"),
    "zeroed.arrow": (SAME_TEXTS["stream.arrow"] + bytes(64), "more follows"),
    "half.json": (SAME_TEXTS["array.json"][:3000], r"item \d+ of the array: .*cut short"),
    "open.json": (b'[{"text": "a"}', "item 2 of the array"),
    "two.json": (b'[{"text": "a"}] [{"text": "b"}]', "more follows"),
    "array.jsonl": (SAME_TEXTS["array.json"], r"must be named \.json"),
    "half.arrow": (SAME_TEXTS["stream.arrow"][:20_000], "cut short"),
    "time.parquet": (parquet({"text": pa.array([2**62], pa.timestamp("ms"))}), "of type timestamp"),
    "latin.csv": ("id,text\n1,café".encode("latin-1"), "line 2: .*--encoding"),
    "wide.csv": ("id,text\n1,a".encode("utf-16"), "--encoding"),
    "half.json.gz": (SAME_TEXTS["c4.json.gz"][:3000], r"line \d\d: the archive is cut short"),
    "half.json.xz": (SAME_TEXTS["a.jsonl.xz"][:3000], "the archive is cut short"),
    "first.json": (b'{"text": "a",\n{"text": "b"}\n', "line 1: this is not one whole"),
    "pretty half.json": (SAME_TEXTS["wrapped pretty.json"][:3000], "record 1: .*cut short"),
    "splits.json": (b'{"a": [{"text": "x"}], "b": [{"text": "y"}]}', r"one of \['a.text', 'b.text'\]"),
    "body.json": (b'{"data": [{"body": "x"}]}', "the columns found are 'data.body'; set --text-column"),
    "wrapped latin.json": (b'{\n"data": [{"text": "a"}, {"text": "\xe9"}]}', "UTF-8"),
    "body.jsonl": (jsonl("ab", "body"), "no document has any text.\n.*line 1: .*found are 'body'"),
    "body.parquet": (parquet({"body": ["a"]}), "found are 'body'; set --text-column"),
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


@pytest.fixture
def warnings(monkeypatch):
    notes = []
    monkeypatch.setattr(events, "listeners", [notes.append])
    return notes


def test_a_pretty_printed_object_is_one_record(tmp_path, warnings):
    record = {"segments": [{"text": "a"}, {"text": "b"}], "text": "a b"}
    assert read(write(tmp_path / "a.json", json.dumps(record, indent=2).encode())) == ["a b"]
    assert not warnings


def test_the_text_column_chooses_among_wrapped_arrays(tmp_path):
    path = write(tmp_path / "a.json", b'{"a": [{"text": "x"}], "b": [{"text": "y"}]}')
    assert read(path, text_column="b.text") == ["y"]


def test_a_wrapped_array_on_one_line_is_read_once_though_the_file_is_cut(tmp_path):
    path = write(tmp_path / "a.json", SAME_TEXTS["wrapped.json"])
    assert [text for _, text in read_in_pieces(path, 9000)[1]] == TEXTS


def test_lines_that_hold_arrays_are_not_unwrapped(tmp_path):
    assert read(write(tmp_path / "a.json", b'{"turns": [{"text": "x"}]}\n{"text": "a"}\n')) == ["a"]


def test_a_file_without_the_column_among_others_gets_a_warning(tmp_path, caplog):
    write(tmp_path / "a.jsonl", jsonl("a"))
    write(tmp_path / "b.jsonl", jsonl("b", "body"))
    assert read(tmp_path) == ["a"]
    assert "b.jsonl, line 1: there is no column 'text'" in caplog.text


UNNAMED = {
    "jsonl": (jsonl(TEXTS), "pass --format jsonl"),
    "json": (SAME_TEXTS["array.json"], "pass --format json"),
    "parquet": (SAME_TEXTS["plain.parquet"], "pass --format parquet"),
    "arrow": (SAME_TEXTS["stream.arrow"], "pass --format arrow"),
    "csv": (b"id,text\n1,a\n", "pass --format csv"),
    "tsv": (b"id\ttext\n1\ta\n", "pass --format tsv"),
}


@pytest.mark.parametrize("format", UNNAMED)
def test_format_is_for_files_whose_names_do_not_say_and_is_the_flag_suggested(tmp_path, format):
    data, advice = UNNAMED[format]
    write(tmp_path / "_SUCCESS", b"")
    for path in (write(tmp_path / "part-00000", data), tmp_path):
        with pytest.raises(SourceError) as caught:
            read(path)
        assert advice in str(caught.value)
        assert "--text-unit" not in str(caught.value)
    write(tmp_path / "part-00001.gz", gzip.compress(data) if format != "parquet" else data)
    write(tmp_path / "part-00002.tmp", data)
    write(tmp_path / "z.txt", b"named")
    assert read(tmp_path, format=format) == [*(["a"] if "sv" in format else TEXTS) * 2, "named"]


def test_format_is_for_txt_files_if_there_are_no_others(tmp_path):
    assert read(write(tmp_path / "a.txt", jsonl(TEXTS)), format="jsonl") == TEXTS


def test_plain_text_of_an_unknown_name_is_offered_both_flags(tmp_path):
    path = write(tmp_path / "a.md", b"one\ntwo")
    with pytest.raises(SourceError, match=r"--format .*--text-unit file"):
        read(path)
    assert read(path, format="text") == ["one", "two"]
    assert read(path, format="text", text_unit="file") == ["one\ntwo"]


NOT_PLAIN_TEXT = {
    "pandas": (b",text\n0,a\n", "--format csv"),
    "spaces in the header": (b"doc id,main text\n1,a\n", "--format csv"),
    "one column": (b'text\n"a, b"\n', "--format csv"),
    "title": (b"My corpus\nid;text\n1;a\n2;b\n", "--format csv"),
    "no header": (b'1,"' + b"long text, " * 9000 + b'"\n', "--format csv. It needs a header"),
    "text first": (b'Some words,1\n"More, words\nhere",0\n', "--format csv"),
    "tabs": (b"Some words\tgood\nMore, words\tbad\n", "--format tsv"),
    "wet": (b"WARC/1.0\r\nWARC-Type: warcinfo\r\n", "WARC or WET .*extract its text"),
    "pdf": (b"%PDF-1.4\n1 0 obj\n", "PDF.*extract its text"),
    "html": (b"<!DOCTYPE html>\n<p>a</p>", "HTML.*extract its text"),
    "sqlite": (b"SQLite format 3\0", "does not look like text"),
    "wide": ("one\ntwo".encode("utf-16"), "--encoding utf-16"),
    "wrapped": (SAME_TEXTS["wrapped.json"], r"--format json\b"),
}


@pytest.mark.parametrize("name", NOT_PLAIN_TEXT)
def test_no_flag_is_suggested_that_would_store_more_than_the_text(tmp_path, name):
    data, advice = NOT_PLAIN_TEXT[name]
    with pytest.raises(SourceError, match=advice) as caught:
        read(write(tmp_path / "part-00000", data))
    assert "--text-unit" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["Well, it rained.\nThen it stopped.\nWe left, wet, at six.\n", "int f() {\n\tg();\n\th();\n}\n"]
)
def test_prose_and_code_are_not_taken_for_a_table(tmp_path, text):
    with pytest.raises(SourceError, match="--text-unit file"):
        read(write(tmp_path / "a", text.encode()))


@pytest.mark.parametrize("form", ["array.json", "pretty.json", "jq.json"])
def test_json_that_is_read_as_lines_gets_the_remedy_that_works_for_its_name(tmp_path, form):
    with pytest.raises(SourceError, match=r"must be named \.json$"):
        read(write(tmp_path / "a.jsonl", SAME_TEXTS[form]))
    with pytest.raises(SourceError, match=r"must be read with --format json$"):
        read(write(tmp_path / "a", SAME_TEXTS[form]), format="jsonl")
    assert read(tmp_path / "a", format="json") == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
def test_a_description_beside_the_records_is_not_read_in_their_place_unsaid(tmp_path, warnings, indent):
    path = write(tmp_path / "a.json", json.dumps({"text": "About", "data": RECORDS}, indent=indent).encode())
    assert read(path, text_column="data.text") == TEXTS
    assert not warnings
    assert read(path) == ["About"]
    assert [("300 records" in each.text, "--text-column data.text" in each.text) for each in warnings] == [
        (True, True)
    ]


BY_PANDAS = {
    "columns": {"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}},
    "one column": {"text": {"0": "a", "1": "b"}},
    "labels": {"id": {"x": 1, "y": 2}, "text": {"x": "a", "y": "b"}},
    "index": {"0": {"text": "a"}, "1": {"text": "b"}},
    "split": {"columns": ["text"], "index": [0, 1], "data": [["a"], ["b"]]},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", BY_PANDAS)
def test_a_table_that_pandas_saved_in_another_layout_names_the_remedy(tmp_path, orient, indent):
    with pytest.raises(SourceError, match=r'pandas.*orient="records"'):
        read(write(tmp_path / "a.json", json.dumps(BY_PANDAS[orient], indent=indent).encode()))


def test_a_nested_record_is_not_blamed_on_pandas(tmp_path):
    with pytest.raises(SourceError, match="of type dict, not text; set --text-column"):
        read(write(tmp_path / "a.json", b'{"text": {"body": "a"}}'))


def fail_second_opening(monkeypatch, error):
    real, calls = pq.ParquetFile, []

    def opening(*args, **options):
        calls.append(None)
        if len(calls) == 2:
            raise error
        return real(*args, **options)

    monkeypatch.setattr(pq, "ParquetFile", opening)


def test_a_later_piece_of_parquet_that_fails_to_open_is_counted(tmp_path, monkeypatch):
    fail_second_opening(monkeypatch, OSError("Couldn't deserialize thrift"))
    _, records = read_in_pieces(write(tmp_path / "a.parquet", SAME_TEXTS["plain.parquet"]), 9000)
    assert [text.fate for _, text in records if not isinstance(text, str)] == [Fate.DAMAGED_FILE]


def test_parquet_that_is_cut_short_counts_once(tmp_path):
    _, records = read_in_pieces(write(tmp_path / "a.parquet", SAME_TEXTS["plain.parquet"][:-9]), 9000)
    assert [text.fate for _, text in records] == [Fate.DAMAGED_FILE]


@pytest.mark.parametrize("error", [pa.ArrowMemoryError("malloc"), OSError("thrift: std::bad_alloc")])
def test_lack_of_memory_is_not_damage(tmp_path, monkeypatch, error):
    fail_second_opening(monkeypatch, error)
    with pytest.raises(SourceError, match="the memory ran out"):
        read_in_pieces(write(tmp_path / "a.parquet", SAME_TEXTS["plain.parquet"]), 9000)
