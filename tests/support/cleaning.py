"""A slow, plain model of words, contamination and similarity, and a reader of what a dataset dropped."""

import itertools
import json
import random
import unicodedata

import pyarrow as pa

from corpora import read_manifest, write

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI")


def words_of(text):
    words, word = [], ""
    for char in text.casefold() + " ":
        is_letter = unicodedata.category(char)[0] in "LNM"
        is_alone = is_letter and unicodedata.name(char, "").startswith(_UNSPACED)
        if is_letter and not is_alone:
            word += char
        else:
            words += filter(None, [word, char * is_alone])
            word = ""
    return words


def grams(words, size):
    return {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}


def overlaps(document, string):
    ours, theirs = words_of(document), words_of(string)
    size = min(len(theirs), 13)
    return size >= 8 and bool(grams(ours, size) & grams(theirs, size))


def jaccard(one, other):
    one, other = (grams(words_of(text), 5) for text in (one, other))
    return len(one & other) / len(one | other)


def prose(rng, words):
    """It shares no 5-gram with any other."""
    return " ".join(f"w{rng.randrange(50_000)}" for _ in range(words))


def chain(length, words=200, seed=0):
    """Each text is the one before, moved on by a word."""
    all_words = prose(random.Random(seed), length + words).split()
    return [" ".join(all_words[at : at + words]) for at in range(length)]


def write_records(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records).encode())


def read_dropped(dataset):
    """The rows of the lists by id, read as docs/format.md says and without shardmill."""
    paths = (dataset / file["path"] for file in read_manifest(dataset)["dropped"])
    tables = (pa.ipc.open_stream(path.read_bytes()).read_all() for path in paths if path.suffix == ".arrow")
    return {row.pop("doc_id"): row for row in itertools.chain.from_iterable(each.to_pylist() for each in tables)}
