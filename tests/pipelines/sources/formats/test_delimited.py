import csv
import io

import pytest

from corpora import write
from shardmill.pipelines import LocalLineTextSource, events
from shardmill.schemas import SourceError

TEXTS = [
    "plain",
    "a, b; c\td|e",
    'say "hi"',
    "two\nlines",
    "007",
    "NA",
    " naïve 中文 ",
    "text",
    "x" * 200_000,
]


def table(delimiter=",", header=("id", "text"), **options):
    sink = io.StringIO()
    rows = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
    writer = csv.writer(sink, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writerows([header, *([row[name.strip().lower()] for name in header] for row in rows)])
    return sink.getvalue()


def read(tmp_path, name, text, **options):
    return list(LocalLineTextSource(write(tmp_path / name, text.encode()), **options).iter_texts())


SAME_TEXTS = {
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "quoted.csv": table(";", quoting=csv.QUOTE_ALL),
    "one column.csv": table(header=["text"]),
    "UPPER.CSV": table(header=["ID", "Text "]),
    "windows.csv": "\ufeff" + table(header=["text", "id"]).replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "title.csv": "Export of May, 2024;\n;\n" + table(";"),
    "notes.csv": "\n# made by a script\nMy corpus\n\n" + table(),
    "spaced.csv": table(";", quoting=csv.QUOTE_ALL).replace('";"', '"; "'),
    "hint.csv": "sep=;\n" + table(";"),
    "empty rows.csv": table().replace("plain\n", "plain\n\n,\n") + ",\n\n",
    "no last newline.csv": table()[:-1],
}


@pytest.mark.parametrize("name", SAME_TEXTS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    assert read(tmp_path, name, SAME_TEXTS[name]) == TEXTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,text\n1,a\n2,b, c\n", "line 3: the header has 2 .* this row 3"),
        ("text\na,\n", "line 2: the header has 1"),
        ("id,text,label\n1,cut sho", "line 2: the header has 3"),
        ('id,text\n1,"never closed\n2,b\n', "line 2: a quote is out of place"),
        ("Text\nid;text\n1;a\n", "lines 1 and 2 could both be the header"),
        ("Text, exported 2024\nid,text\n1,a\n", "lines 1 and 2 could both be the header"),
        ("Reviews, of May\nid,text\n1,a\n", "remove the first if it is a title"),
        ("kind;body\ntext;a\ncode;b\n", r"--text-column to one of \['kind', 'body'\]"),
        ("text,text\na,b\n", "two columns named"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, text, cause):
    with pytest.raises(SourceError, match=cause):
        read(tmp_path, "a.csv", text)


def test_a_quoted_line_that_names_the_column_is_text(tmp_path):
    assert read(tmp_path, "a.csv", 'text\n"one\nfax, text, mail"\ntwo\n') == ["one\nfax, text, mail", "two"]


def test_each_line_that_an_open_quote_swallows_is_counted(stages, tmp_path, out):
    source = write(tmp_path / "a.tsv", b'id\ttext\n1\ta\n2\t"open\n3\tb\n4\tc\n')
    assert stages.run(source, out, on_error="skip").manifest.counts.skipped == {"malformed": 3}


def test_skipping_errors_does_not_drop_a_table_with_an_ambiguous_header(stages, source, tmp_path, out):
    table = write(tmp_path / "a.csv", b"Text\nid;text\n1;a\n")
    with pytest.raises(SourceError, match=r"a\.csv: lines 1 and 2 could both be the header"):
        stages.run([source, table], out, on_error="skip")


UNQUOTED = ['"Open, he said', "plain", 'a nail of 5"', "last"]
SWALLOWING = {
    "ids.tsv": "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(UNQUOTED)),
    "labels.tsv": "text\tlabel\r\n" + "".join(f"{text}\tgood\r\n" for text in UNQUOTED),
    "bars.csv": "id|text|n\n" + "".join(f"{number}|{text}|\n" for number, text in enumerate(UNQUOTED)),
}


@pytest.mark.parametrize("name", SWALLOWING)
def test_a_quote_that_swallows_rows_is_named_with_the_way_out(tmp_path, name):
    with pytest.raises(SourceError, match=r'line 2: a quote \("\) joins .* next 2 .*--no-quoting'):
        read(tmp_path, name, SWALLOWING[name])
    assert read(tmp_path, name, SWALLOWING[name], quoting=False) == UNQUOTED
    assert len(read(tmp_path, name, SWALLOWING[name], quoting=True)) == 2


def test_swallowed_rows_are_counted_under_skip(stages, tmp_path, out):
    source = write(tmp_path / "a.tsv", SWALLOWING["ids.tsv"].encode())
    assert stages.run(source, out, on_error="skip").manifest.counts.skipped == {"malformed": 3}


@pytest.mark.parametrize(
    ("text", "texts", "is_doubted"),
    [
        ('text\n"a\nb"\nc\n', ["a\nb", "c"], True),
        ('id\ttext\n1\t"def f():\n\treturn"\n', ["def f():\n\treturn"], True),
        ('id,text\n1,"a, b"\n2,"Price\n2,000"\n', ["a, b", "Price\n2,000"], False),
        ('id\ttext\n1\t"a\nb"\n', ["a\nb"], False),
    ],
)
def test_a_quoted_cell_of_several_lines_stays_one_document(tmp_path, monkeypatch, text, texts, is_doubted):
    notes = []
    monkeypatch.setattr(events, "listeners", [notes.append])
    assert read(tmp_path, "a.tsv", text) == texts
    assert ["--no-quoting" in note.text for note in notes] == [True] * is_doubted
