"""The dataset card, README.md, which tells `datasets` and the Hub where the splits are."""

import contextlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import yaml

from shardmill.pipelines.runtime.terminal import printable
from shardmill.schemas.columns import columns_for
from shardmill.schemas.files import Checksum
from shardmill.schemas.manifest import ELEMENTS, MANIFEST_FILE, Manifest
from shardmill.schemas.quantities import plural

CORPUS, THIS_DATASET = "CORPUS", "THIS_DATASET"
"""What the command has in place of the corpus's and this dataset's locations."""

_SEAL = "\n<!-- Written by shardmill, which leaves it alone once it is edited. {} -->\n"
_HEADER = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)^---\r?$\n?", re.DOTALL | re.MULTILINE)
_CONFIGS = re.compile(rb"^configs:.*\n(?:[-#\s].*\n)*", re.MULTILINE)
_RAW_CONFIG = "not_for_training"
_LOADING = (
    "Open this folder with `datasets.load_dataset`, or train on it with `shardmill.loader.ShardLoader`."
)
_LOADING_PADDED = f"""Train on it with `shardmill.loader.ShardLoader`, which makes the labels.
A trainer that is given the stored rows would learn every token, padding and prompts too.
So `datasets.load_dataset` opens them only by the name `{_RAW_CONFIG}`."""
_PARTITIONS = "\nEach partition, the folder above a `train/`, is a dataset that shardmill opens by its path."
_BODY = """---
{header}---

# Tokenized shards

{documents:,} documents, as {tokens:,} tokens of <code>{tokenizer}</code> in rows of {settings.max_seq_len:,},
packed by `{settings.packing}`. A document is {settings.document_form}. The tokenizer is in `tokenizer/`.

| Split | Documents | Tokens | Rows | Shards |
|---|---|---|---|---|
{splits}

## Source

{corpus}
{recipe}{command}
## Using it

A segment is the part of a document that lies in one row.

| Column | Meaning |
|---|---|
{columns}

{loading}
`shardmill verify` checks it against `manifest.json`. Its fingerprint is `{fingerprint}`.
"""


@dataclass(frozen=True)
class Origin:
    """Where a dataset came from. The card is shared, so it gets no path, host or secret."""

    hub_dataset: str | None = None
    """OWNER/NAME."""
    revision: str | None = None
    licenses: Sequence[str] = ()
    command: Sequence[str] = ()
    """Its lines. Empty where no command can build the dataset."""


def make_card(manifest: Manifest, origin: Origin) -> bytes:
    header = {
        "license": list(origin.licenses),
        "source_datasets": [origin.hub_dataset] if origin.hub_dataset else [],
        "tags": ["shardmill", "tokenized"],
        "configs": _configs(manifest),
    }
    splits = manifest.all_splits()
    rows = (
        f"| {name} | {split.documents:,} | {split.tokens:,} | {split.rows:,} | {split.num_shards:,} |"
        for name, split in zip(map(_as_text, splits), splits.values(), strict=True)
    )
    columns = (
        f"| `{column.name}` | {column.meaning.format(dtype=manifest.dtype, settings=manifest.settings)} |"
        for column in columns_for(manifest.settings)
    )
    partitions = _PARTITIONS if manifest.partitions else ""
    body = _BODY.format(
        header=yaml.safe_dump({key: each for key, each in header.items() if each}, sort_keys=False),
        documents=manifest.counts.documents,
        tokens=manifest.counts.tokens,
        tokenizer=_as_text(manifest.tokenizer.name),
        corpus=_corpus(manifest, origin),
        recipe=_recipe(manifest),
        command=_command(manifest, origin),
        settings=manifest.settings,
        columns="\n".join(columns),
        splits="\n".join(rows),
        loading=(_LOADING if manifest.settings.packing == "concat" else _LOADING_PADDED) + partitions,
        fingerprint=manifest.fingerprint,
    )
    return _sealed(body.encode())


def _as_text(text: str) -> str:
    """Markdown and HTML both leave a character reference alone."""
    return "".join(char if char.isalnum() or char in "/-." else f"&#{ord(char)};" for char in printable(text))


def _corpus(manifest: Manifest, origin: Origin) -> str:
    files = f"{plural(manifest.source.files, 'file')}, which `sources.arrow` lists"
    if manifest.source.kind == ELEMENTS:
        return "The records came from a Beam pipeline, through `WriteShards`."
    if manifest.source.kind == "demo":
        return f"The corpus is the standard library of the Python that built it: {files}."
    if not origin.hub_dataset:
        return f"The corpus is {files}."
    link = f"[{_as_text(origin.hub_dataset)}](https://huggingface.co/datasets/{quote(origin.hub_dataset)})"
    revision = f", at revision {_as_text(origin.revision)}" if origin.revision else ""
    licenses = ", ".join(map(_as_text, origin.licenses))
    terms = f"Its licence is {licenses}." if licenses else "See its page for its licence."
    return f"The corpus is {link}{revision}: {files}. {terms}"


def _command(manifest: Manifest, origin: Origin) -> str:
    if not origin.command:
        return ""
    command = " \\\n        ".join(origin.command)
    corpus = origin.command[0].split()[2]
    is_own = any(step.step in ("transform", "decontaminate", "dedup_against") for step in manifest.recipe)
    notes = {
        f"`{CORPUS}` is the folders or files as named, in the order of `sources.arrow`.": corpus == CORPUS,
        f"`{THIS_DATASET}` is a local copy of this folder.": f"--tokenizer {THIS_DATASET}/" in command,
        "Transforms, benchmarks and datasets are named without folders, and are not included.": is_own,
        "The plug-in's `source_options` are not recorded.": "--data-source " in command,
    }
    explained = "".join(f"- {note}\n" for note, applies in notes.items() if applies)
    block = f"\nThis builds it again:\n\n    {command}\n"
    return f"{block}\n{explained}" if explained else block


def _recipe(manifest: Manifest) -> str:
    drops = ", ".join(f"{count:,} `{reason}`" for reason, count in manifest.counts.skipped.items() if count)
    if not (flags := manifest.recipe_flags()):
        return f"\n{manifest.counts.records:,} records were read. Left out: {drops}.\n" if drops else ""
    # Every line of an indented block is text.
    block = "".join(f"    {line}\n" for flag in flags for line in printable(flag).splitlines())
    lists = " `dropped/` lists each duplicate and contaminated record." if manifest.dropped else ""
    return (
        f"\n{manifest.counts.records:,} records were read, and passed these steps in order:\n\n{block}\n"
        f"Left out: {drops or 'none'}.{lists}\n"
    )


def _configs(manifest: Manifest) -> list[dict[str, object]]:
    """The patterns pass over the shards of an earlier build with another count."""
    paths: dict[str, list[str]] = {}
    for folder, split in manifest.all_splits().items():
        paths.setdefault(posixpath.basename(folder), []).extend(
            [
                f"{folder}/shard-*-of-{split.num_shards:05d}.arrow",
                *(tail.path for tail in split.files[split.num_shards :]),
            ]
        )
    data_files = [{"split": name, "path": each} for name, each in sorted(paths.items())]
    if manifest.settings.packing == "concat":
        return [{"config_name": "default", "data_files": data_files}]
    # Of two configurations with no default, `load_dataset` asks which is meant.
    return [
        {"config_name": _RAW_CONFIG, "data_files": data_files},
        {"config_name": "sources", "data_files": [{"split": "train", "path": [manifest.source.index.path]}]},
    ]


def card_of_partition(splits: list[str], is_leaf: bool) -> bytes:
    """For padded rows, so that `load_dataset` refuses a partition's folder as it does the whole."""
    data_files = [{"split": name, "path": f"{'' if is_leaf else '**/'}{name}/*.arrow"} for name in splits]
    configs = [
        {"config_name": _RAW_CONFIG, "data_files": data_files},
        {"config_name": "manifest", "data_files": MANIFEST_FILE},
    ]
    return f"---\n{yaml.safe_dump({'configs': configs}, sort_keys=False)}---\n\n{_LOADING_PADDED}\n".encode()


def card_to_write(edited: bytes | None, manifest: Manifest, origin: Origin) -> bytes | None:
    """For a folder whose README.md, if it is somebody's own work, is `edited`. None leaves that as it is."""
    if edited is None:
        return make_card(manifest, origin)
    card = with_file_list(edited, manifest) if is_ours(edited) else edited
    return None if card == edited else card


def is_ours(card: bytes) -> bool:
    """Whether a README.md is a card of ours, edited or not: it still has our last line, or our file list."""
    has_seal = _SEAL.partition("{}")[0].strip().encode() in card
    return has_seal or b"train/shard-*-of-" in _header_and_text(card)[0]


def with_file_list(card: bytes, manifest: Manifest) -> bytes:
    """An edited card, with a header that leads `datasets` to this dataset's files. The rest stays."""
    (header, text), configs = _header_and_text(card), _configs(manifest)
    with contextlib.suppress(yaml.YAMLError, LookupError, TypeError):
        if yaml.safe_load(header)["configs"][: len(configs)] == configs:
            return card
    lines = yaml.safe_dump({"configs": configs}, sort_keys=False).encode()
    return b"---\n" + _CONFIGS.sub(b"", header) + lines + b"---\n" + text


def _header_and_text(card: bytes) -> tuple[bytes, bytes]:
    header = _HEADER.match(card)
    return (header[1], card[header.end() :]) if header else (b"", card)


def fingerprint_in(card: bytes) -> str | None:
    """Of the dataset that its text describes, unless that sentence was removed."""
    stated = re.search(rb"Its fingerprint is `([0-9a-f]{32})`", card)
    return stated[1].decode() if stated else None


def is_unedited(card: bytes) -> bool:
    return card == _sealed(card.rpartition(b"\n<!--")[0])


def _sealed(body: bytes) -> bytes:
    return body + _SEAL.format(Checksum(body)).encode()
