"""Small corpora to build from, and ways to look at what was built."""

import json
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow as pa

from shardmill.pipelines import build_shards
from shardmill.schemas import DataConfig

ROOT = Path(__file__).parents[2]
SHARDMILL = str(Path(sys.executable).with_name("shardmill"))
EOS, BOS = 256, 257
WORDS = ["the", "mill", "grinds", "1,024", "naïve", "中文", "😀", "\n", "  ", "don't", "x=y;", "Привет"]


def make_texts(count, seed=0, words=40):
    """Distinct texts of very different lengths."""
    rng = random.Random(seed)
    lengths = (int(rng.expovariate(1 / words)) for _ in range(count))
    return [f"{seed}.{n} " + " ".join(rng.choices(WORDS, k=length)) for n, length in enumerate(lengths)]


def real_documents(seed, count):
    """Stretches of the standard library's code and docstrings, other than those that the probe reads."""
    rng, paths = random.Random(seed), sorted(Path(sysconfig.get_path("stdlib")).glob("[e-z]*.py"))
    files = (path.read_text("utf-8") for path in rng.choices(paths, k=count))
    return [text[rng.randrange(len(text)) :][: rng.randrange(1, 4000)] for text in files]


def jsonl(texts, column="text"):
    return "".join(json.dumps({column: text}) + "\n" for text in texts).encode()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def build(source, out, **settings):
    """Run the real job, with the built-in tokenizer unless told otherwise. Returns the manifest."""
    defaults = {"data_files": source, "tokenizer_path": "bytes", "max_seq_len": 64, "workers": 1}
    return build_shards(DataConfig(output_dir=out, **defaults | settings)).manifest


def run_cli(*words, **options):
    return subprocess.run([SHARDMILL, *map(str, words)], capture_output=True, text=True, **options)


def read_manifest(dataset):
    return json.loads((Path(dataset) / "manifest.json").read_bytes())


def read_rows(dataset, split="train"):
    """The rows, read as docs/format.md says and without shardmill."""
    files = read_manifest(dataset)["splits"][split]["files"]
    tables = (pa.ipc.open_stream((Path(dataset) / file["path"]).read_bytes()).read_all() for file in files)
    return [row for table in tables for row in table.to_pylist()]


def read_documents(dataset, split="train"):
    """Each document's ids by its id, in the stored order."""
    documents = {}
    for row in read_rows(dataset, split):
        at = 0
        for length, doc_id, offset in zip(
            row["doc_lengths"], row["doc_ids"], row["doc_offsets"], strict=True
        ):
            ids = documents.setdefault(doc_id, [])
            assert offset == len(ids)
            assert length > 0
            ids += row["input_ids"][at : at + length]
            at += length
    return documents


def read_texts(dataset, split="train"):
    """The texts of a dataset built with `bytes` and EOS, in the corpus's order."""
    documents = sorted(read_documents(dataset, split).items())
    assert {ids[-1] for _, ids in documents} == {EOS}
    return [bytes(ids[:-1]).decode() for _, ids in documents]


def snapshot(dataset):
    """Every file that must be reproducible."""
    files = (path for path in Path(dataset).rglob("*") if path.is_file() and path.name != "build.json")
    return {str(path.relative_to(dataset)): path.read_bytes() for path in files}
