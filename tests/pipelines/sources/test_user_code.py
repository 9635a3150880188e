"""A source's own code is part of what was built from."""

import os
import subprocess
import sys

import pytest

from corpora import jsonl, read_texts, write
from shardmill.pipelines import SOURCE_REGISTRY, LocalLineTextSource

FILES = {
    "main.py": """
import os
import filters
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.sources.registry import listing_of
from shardmill.schemas import DataConfig

STOP_WORDS = {"a", "b", "c", "d"}

def is_short(text):
    return len(text) < 50

class Mine(filters.Base):
    def iter_texts(self):
        import late
        return (t for t in super().iter_texts() if is_short(t) and late.keep(t) and t not in STOP_WORDS)

source = Mine("a.jsonl")
source.least = 7
source.config = DataConfig(workers=os.getpid() % 1000 + 1)
listing = listing_of(source, DataConfig())
print(listing.stamp)  # unrelated
""",
    "filters.py": """
import re
import helpers
from shardmill.pipelines import LocalLineTextSource

class Base(LocalLineTextSource):
    BAD = re.compile("spam")

    def iter_texts(self):
        return (t for t in super().iter_texts() if helpers.keep(t) and not self.BAD.search(t))
""",
    "helpers.py": "from deeper import LIMIT\ndef keep(text): return len(text) > LIMIT",
    "deeper.py": "LIMIT = 3",
    "late.py": "def keep(text): return 'x' not in text",
}
EDITS = [
    ("main.py", "< 50", "< 60"),
    ("main.py", '"d"}', '"e"}'),
    ("main.py", "least = 7", "least = 8"),
    ("filters.py", "spam", "eggs"),
    ("helpers.py", ">", "<"),
    ("deeper.py", "3", "4"),
    ("late.py", "x'", "y'"),
]


@pytest.mark.integration
def test_an_edit_anywhere_in_the_filter_changes_the_stamp_and_nothing_else_does(tmp_path):
    def stamp(name, old, new):
        for each, text in FILES.items():
            write(tmp_path / each, (text.replace(old, new) if each == name else text).encode())
        environment = os.environ | {"PYTHONHASHSEED": "random"}
        return subprocess.check_output([sys.executable, "-B", "main.py"], cwd=tmp_path, env=environment)

    write(tmp_path / "a.jsonl", jsonl("a"))
    first = stamp("", "", "")
    assert stamp("main.py", "# unrelated", "\nother = 1") == first
    assert len({first, *(stamp(*edit) for edit in EDITS)}) == 1 + len(EDITS)


class Filtering(LocalLineTextSource):
    def iter_texts(self):
        return filter(keep, super().iter_texts())


class PlugIn:
    def iter_texts(self):
        return filter(keep, ["a", "bb"])

    def source_fingerprint(self):
        return "constant"


def keep(text):
    return len(text) == 1


@pytest.mark.parametrize("make", [Filtering, lambda paths: PlugIn()])
def test_an_edited_helper_gives_new_tokens_and_an_unedited_one_the_cached(
    stages, tmp_path, monkeypatch, make
):
    monkeypatch.setitem(SOURCE_REGISTRY, "mine", lambda config: make(config.data_files))
    source = write(tmp_path / "a.jsonl", jsonl(["a", "bb"]))

    def run(name):
        result = stages.run(source, tmp_path / name, data_source="mine", cache_dir=str(tmp_path / "cache"))
        return read_texts(tmp_path / name), result.reused_documents

    assert (run("first"), run("again")) == ((["a"], 0), (["a"], 1))
    monkeypatch.setitem(globals(), "keep", lambda text: len(text) == 2)
    assert run("edited") == (["bb"], 0)
