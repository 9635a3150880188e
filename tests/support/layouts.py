"""The presets' corpora in miniature, with the real file names, formats and cards."""

import gzip
import io
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from corpora import jsonl, make_texts
from shardmill.pipelines.sources.formats.streams import zstd

REDPAJAMA = "togethercomputer/RedPajama-Data-1T"
REDPAJAMA_ROOT = "redpajama-data-1T/v1.0.0"
REDPAJAMA_FILES = {
    "arxiv": ["arxiv_0a1b-2c.jsonl", "arxiv_f3d4-5e.jsonl"],
    "book": ["book.jsonl"],
    "c4": ["c4-train.00000-of-01024.jsonl", "c4-train.00001-of-01024.jsonl"],
    "common_crawl": ["2019-30/en_head_0000.json.gz.dedup.classifier.jsonl.zst"],
    "github": ["filtered_08cdfa.sampled.jsonl"],
    "stackexchange": ["stackexchange.jsonl"],
    "wikipedia": ["wiki.jsonl"],
}
C4_FILES = [f"en/c4-train.{number:05d}-of-01024.json.gz" for number in range(1024)]


def parquet(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def tar(members, mode="w", **options):
    """`members` are contents by name. A `TarInfo` stands for a member without content, such as a link."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=mode, **options) as archive:
        for name, data in members.items():
            if isinstance(data, tarfile.TarInfo):
                archive.addfile(data)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return sink.getvalue()


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


def texts_of(*paths):
    return [text for path in paths for text in make_texts(3, seed=zlib.crc32(path.encode()))]


def content(path):
    texts = texts_of(path)
    if path.endswith(".parquet"):
        return parquet({"text": texts, "id": range(3)}, row_group_size=2)
    compress = {"gz": lambda data: gzip.compress(data, mtime=0), "zst": zstd.compress}
    return compress.get(path.rpartition(".")[2], bytes)(jsonl(texts))


def card(configs, **extra):
    """`configs` gives each one's patterns by split."""
    listed = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": path} for split, path in splits.items()],
        }
        | extra
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()


def repo(paths, configs=None):
    return {path: content(path) for path in paths} | ({"README.md": card(configs)} if configs else {})


def add_presets(site):
    site.repos["allenai/c4"] = repo(
        [
            *C4_FILES,
            "en/c4-validation.00000-of-00008.json.gz",
            "realnewslike/c4-train.00000-of-00512.json.gz",
        ],
        {
            "en": {"train": "en/c4-train.*.json.gz", "validation": "en/c4-validation.*.json.gz"},
            "realnewslike": {"train": "realnewslike/c4-train.*.json.gz"},
        },
    )
    site.repos["monology/pile-uncopyrighted"] = repo(
        ["train/00.jsonl.zst", "train/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"]
    )
    for name in ("fineweb", "fineweb-edu"):
        site.repos[f"HuggingFaceFW/{name}"] = repo(
            ["data/CC-MAIN-2013-20/000_00000.parquet", "sample/10BT/000_00000.parquet"],
            {"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}},
        )
    site.repos["roneneldan/TinyStories"] = repo(
        ["data/train-00000-of-00004-2d5a.parquet", "data/validation-00000-of-00001-869c.parquet"],
        {"default": {"train": "data/train-*", "validation": "data/validation-*"}},
    )
    urls = {
        subset: [site.put(f"{REDPAJAMA_ROOT}/{subset}/{name}", content(f"{subset}/{name}")) for name in names]
        for subset, names in REDPAJAMA_FILES.items()
    }
    urls["c4"] += urls["github"]  # As in one copy of the real list.
    site.repos[REDPAJAMA] = {f"urls/{subset}.txt": "\n".join(each).encode() for subset, each in urls.items()}
    site.repos[REDPAJAMA]["RedPajama-Data-1T.py"] = b"# A loading script, which `datasets` refuses."
