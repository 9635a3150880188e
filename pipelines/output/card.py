"""The dataset card, README.md, which tells `datasets` and the Hub where the splits are."""

from urllib.parse import quote

import yaml

from shardmill.pipelines.output.origin import CORPUS, THIS_DATASET, Origin
from shardmill.pipelines.runtime.terminal import printable
from shardmill.schemas.manifest import ELEMENTS, Checksum, Manifest
from shardmill.schemas.quantities import plural

CARD_FILE = "README.md"

_SEAL = "\n<!-- Written by shardmill, which leaves it alone once it is edited. {} -->\n"
_CONVERSATION = "one conversation, as the chat template renders it"
_MASK = "| `loss_mask` | true where a token is trained on, by `--train-on {}` |\n"
_BODY = """---
{header}---

# Tokenized shards

{documents:,} documents, as {tokens:,} tokens of <code>{tokenizer}</code> in rows of {settings.max_seq_len:,},
packed by `{settings.packing}`. A document is {form}. The tokenizer is in `tokenizer/`.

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
| `input_ids` | the row's token ids, as `{dtype}` |
| `doc_lengths` | the lengths of its segments; what follows their sum is padding |
| `doc_ids` | each segment's document; `sources.arrow` leads from it to a file and a record |
| `doc_offsets` | the token of its document at which each segment starts |
{mask}
Open this folder with `datasets.load_dataset`, or train on it with `shardmill.loader.ShardLoader`.
`shardmill verify` checks it against `manifest.json`. Its fingerprint is `{fingerprint}`.
"""


def make_card(manifest: Manifest, origin: Origin) -> bytes:
    header = {
        "license": list(origin.licenses),
        "source_datasets": [origin.hub_dataset] if origin.hub_dataset else [],
        "tags": ["shardmill", "tokenized"],
        "configs": [{"config_name": "default", "data_files": _data_files(manifest)}],
    }
    rows = (
        f"| {name} | {split.documents:,} | {split.tokens:,} | {split.rows:,} | {split.num_shards:,} |"
        for name, split in manifest.splits.items()
    )
    body = _BODY.format(
        header=yaml.safe_dump({key: each for key, each in header.items() if each}, sort_keys=False),
        documents=manifest.counts.documents,
        tokens=manifest.counts.tokens,
        tokenizer=_as_text(manifest.tokenizer.name),
        corpus=_corpus(manifest, origin),
        recipe=_recipe(manifest),
        command=_command(manifest, origin),
        settings=manifest.settings,
        form=_CONVERSATION if manifest.has_masks else f"`{manifest.settings.document_form}`",
        mask=_MASK.format(manifest.settings.train_on) * manifest.has_masks,
        splits="\n".join(rows),
        dtype=manifest.dtype,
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
    is_own = any(step.step in ("transform", "decontaminate") for step in manifest.recipe)
    notes = {
        f"`{CORPUS}` is those files, in the order of `sources.arrow`.": origin.command[0].split()[2]
        == CORPUS,
        f"`{THIS_DATASET}` is a local copy of this folder.": f"--tokenizer {THIS_DATASET}/" in command,
        "Transforms and benchmark files are named without their folders, and are not included.": is_own,
        "The plug-in's `source_options` are not recorded.": "--data-source " in command,
    }
    explained = "".join(f"\n- {note}" for note, applies in notes.items() if applies)
    return f"\nThis builds it again:\n\n    {command}\n{explained}" + "\n" * bool(explained)


def _recipe(manifest: Manifest) -> str:
    drops = ", ".join(f"{count:,} `{reason}`" for reason, count in manifest.counts.skipped.items() if count)
    if not (flags := manifest.recipe_flags()):
        return f"\n{manifest.counts.records:,} records were read. Left out: {drops}.\n" if drops else ""
    # Every line of an indented block is text.
    block = "".join(f"    {line}\n" for flag in flags for line in printable(flag).splitlines())
    lists = " `dropped/` lists each duplicate and contaminated record." * bool(manifest.dropped)
    return (
        f"\n{manifest.counts.records:,} records were read, and passed these steps in order:\n\n{block}\n"
        f"Left out: {drops or 'none'}.{lists}\n"
    )


def _data_files(manifest: Manifest) -> list[dict[str, object]]:
    """The patterns pass over the shards of an earlier build with another count."""
    return [
        {
            "split": name,
            "path": [
                f"{name}/shard-*-of-{split.num_shards:05d}.arrow",
                *(tail.path for tail in split.files[split.num_shards :]),
            ],
        }
        for name, split in manifest.splits.items()
    ]


def is_current(card: bytes, manifest: Manifest) -> bool:
    """Whether an edited card still leads to this dataset's files."""
    try:
        return bool(
            yaml.safe_load(card.split(b"---")[1])["configs"][0]["data_files"] == _data_files(manifest)
        )
    except (yaml.YAMLError, LookupError, TypeError):
        return False


def is_unedited(card: bytes) -> bool:
    return card == _sealed(card.rpartition(b"\n<!--")[0])


def _sealed(body: bytes) -> bytes:
    return body + _SEAL.format(Checksum(body)).encode()
