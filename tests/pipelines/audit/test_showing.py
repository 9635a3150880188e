"""inspect and report, on a corpus that tries to be more than text."""

import html.parser
import re

import pytest

from corpora import EOS, jsonl, write
from shardmill.pipelines.audit import sample
from shardmill.schemas import ConfigError, DatasetError

HOSTILE = (
    "</pre><script>alert(1)</script><img src=x onerror=alert(2)>\x1b]0;title\x07\u202e[bold]\r\n  padding: 9"
)


@pytest.fixture
def dataset(stages, tmp_path):
    source = write(tmp_path / "<i>\x1b[2J.jsonl", jsonl([HOSTILE, "", "b" * 300, "<|endoftext|>"]))
    stages.run(source, tmp_path / "<b>out", max_seq_len=256, shuffle=False, bos=True)
    return tmp_path / "<b>out"


def test_a_row_shows_its_boundaries_special_tokens_and_padding(command, dataset):
    row = command("inspect", dataset, "--row=1", "--json").values
    first, second = row["segments"]
    assert (first["doc_id"], first["record"], first["offset"] + first["length"]) == (2, 3, 302)
    assert [(span["text"], span["special_id"]) for span in second["spans"]] == [
        ("<|startoftext|>", 257),
        ("<|endoftext|>", None),
        ("<|endoftext|>", EOS),
    ]
    assert row["padding"] == 256 - first["length"] - 15
    assert command("inspect", dataset, "--row=1").text.splitlines()[-3:] == [
        "    | <|endoftext|>",
        "    special token 256: <|endoftext|>",
        f"  padding: {row['padding']} tokens",
    ]
    with pytest.raises(DatasetError, match="are 0 to 1"):
        command("inspect", dataset, "--row=2")


def test_the_glance_says_whether_there_is_bos(command, dataset, stages, source, out):
    stages.run(source, out)
    assert "BOS is <|startoftext|> (id 257)" in command("inspect", dataset).text
    assert "no BOS" in command("inspect", out).text
    assert command("inspect", dataset, "--json").values["counts"]["skipped"] == {"empty": 1}


@pytest.mark.parametrize("words", [["inspect", "--row=0"], ["trace", "--step=0", "--batch-size=2"]])
def test_the_corpus_does_nothing_to_a_terminal(command, dataset, words):
    text = command(*words, dataset).text
    assert r"\x1b]0;title\x07\u202e[bold]\r" in text
    assert text.replace("\n", "").isprintable()
    assert "  padding: 9" not in text.splitlines()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_report_has_the_corpus_as_text_and_loads_nothing(command, dataset, tmp_path):
    path = tmp_path / "page.html"
    assert command("report", dataset, "--out", path, "--json").values["report"] == str(path)
    page = Page(path.read_text())
    assert not page.tags & {"script", "img", "b", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    for text in (
        "</pre><script>alert(1)</script>",
        r"<i>\x1b[2J.jsonl",
        "<b>out",
        "Skipped: empty",
        "1 of 3 documents",
    ):
        assert text in page.text


def test_a_report_replaces_only_a_report_unasked(command, dataset, tmp_path):
    path = write(tmp_path / "page.html", b"mine")
    with pytest.raises(ConfigError, match="is no report"):
        command("report", dataset, "--out", path)
    assert command("report", dataset, "--out", path, "--overwrite").status == 0
    assert command("report", dataset, "--out", path).status == 0


def test_the_report_ranks_files_by_their_tokens(command, stages, tmp_path, out, monkeypatch):
    write(tmp_path / "corpus/many.jsonl", jsonl(["a"] * 1000))
    write(tmp_path / "corpus/long.jsonl", jsonl(["b" * 5999]))
    stages.run(tmp_path / "corpus", out, num_shards=5)
    command("report", out, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "long.jsonl16,00075.0%\nmany.jsonl1,0002,00025.0%" in Page(page).text
    assert "bytes per token1.00, as UTF-8 text, in a sample of 6,999 tokens" in Page(page).text
    assert re.findall(r'text-anchor="end">([\w,]+)<', page) == ["documents", "0", "500", "1,000"]

    monkeypatch.setattr(sample, "SAMPLED_BYTES", 1)
    command("report", out, "--out", tmp_path / "page.html")
    assert "estimated from a sample" in (tmp_path / "page.html").read_text()
