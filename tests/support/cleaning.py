"""A slow, plain model of words, contamination and similarity, and a reader of what a dataset dropped."""

import functools
import itertools
import json
import random
import unicodedata

import pyarrow as pa

from corpora import read_manifest, write

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI")


@functools.cache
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


def tenths(word):
    by_script = {"CJK": 6, "HIRAGANA": 3, "KATAKANA": 3, "THAI": 2}
    return by_script.get(unicodedata.name(word[0]).split()[0], 10)


@functools.cache
def stretches_of(string):
    """Those that contaminate, each between spaces."""
    words = words_of(string)
    before = [0, *itertools.accumulate(map(tenths, words))]
    pairs = itertools.combinations(range(len(before)), 2)
    stretches = [words[a:b] for a, b in pairs if before[b - 1] < before[a] + 130 <= before[b]]
    stretches += [words] if 80 <= before[-1] < 130 else []
    return [
        f" {' '.join(each)} "
        for each in stretches
        if sum(tenths(word) for word in each if not word.isdigit()) >= 40
    ]


def overlaps(document, string):
    return any(map(f" {' '.join(words_of(document))} ".__contains__, stretches_of(string)))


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
    return {
        row.pop("doc_id"): row for row in itertools.chain.from_iterable(each.to_pylist() for each in tables)
    }


RECIPE = {
    "where": "score >= 1",
    "template": r"{{ title }}\n\n{{ body }}",
    "dedup": "near",
    "val_fraction": 0.1,
}


def write_raw_corpus(folder):
    """Five files of 30 records in `in/`, each with every kind of drop, and what `recipe_flags` names."""
    rng, question = random.Random(0), "Why did seven grey millers walk into the windy mill?"
    records = [{"title": "A page", "body": prose(rng, 150), "score": 1} for _ in range(150)]
    for first in range(0, 150, 30):
        records[first]["title"], records[first + 1]["score"], records[first + 2]["score"] = "spam", 0, None
        records[first + 3]["body"] += f" {question.upper()}"
        records[first + 4] = records[4]
        records[first + 6]["body"] = records[first + 5]["body"] + " edited"
        write_records(folder / f"in/{first // 30}.jsonl", records[first : first + 30])
    write_records(folder / "evals.jsonl", [{"question": question}])
    write(
        folder / "clean.py",
        b"def no_spam(record):\n    return None if record['title'] == 'spam' else record\n",
    )
    return records


def recipe_flags(folder):
    files = [f"--transform={folder}/clean.py:no_spam", f"--decontaminate={folder}/evals.jsonl"]
    return [*files, *(f"--{name.replace('_', '-')}={value}" for name, value in RECIPE.items())]
