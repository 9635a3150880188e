"""Export whole documents with their labels, as a `DatasetDict` of Hugging Face's `datasets`.

It is what `save_to_disk` writes, so `load_from_disk` opens it. Its card lists the files, so `load_dataset`
does too. Neither library is needed to write it.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
import yaml
from numpy.typing import NDArray

from shardmill.loader import SourceEpoch, first_epoch
from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.exporting import miscounted
from shardmill.pipelines.storage.arrow import numbers_array
from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas.columns import IGNORE_INDEX
from shardmill.schemas.documents import StoredDocument, documents_of, stretches_of
from shardmill.schemas.errors import ConfigError, MissingSplitError
from shardmill.schemas.files import Checksum
from shardmill.schemas.manifest import CARD_FILE, stop_ids_of

FILE_TOKENS = 2**26
_BATCH_TOKENS = 2**20
_TYPES = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int32()}
_SCHEMA = pa.schema([(name, pa.list_(kind)) for name, kind in _TYPES.items()])
_PARTIAL = ".partial"
_MARK = "<!-- Written by `shardmill export`. -->"
_CARD = f"""---
{{header}}---

Each row is one whole document, with its `input_ids`, `attention_mask` and `labels`. A label is {IGNORE_INDEX}
where the token is not trained on. The tokenizer is in `tokenizer/`.

{_MARK}
"""


def export_datasets(data: Sequence[str], split: str | None, out: str, overwrite: bool) -> dict[str, Any]:
    """One epoch of `data`, which is datasets or a recipe. Without a `split`, of every one."""
    epochs = {}
    for name in [split] if split else ["train", "validation"]:
        with contextlib.suppress(*([] if split else [MissingSplitError])):
            epochs[name] = first_epoch(data if len(data) > 1 else data[0], name)
    sources = [each for epoch in epochs.values() for each in epoch]
    # A chat dataset's tokenizer has the template.
    dataset = Dataset(max(sources, key=lambda each: each.folder.manifest.settings.has_masks).folder)
    with _replacing(out, overwrite) as folder:
        held_out: dict[int, str] = {}
        written = {
            name: _write_split(folder / name, _without_leak(epochs[name], name, held_out))
            for name in reversed(epochs)
        }
        splits = dict(reversed(written.items()))
        for file in dataset.manifest.tokenizer.files:
            Disk().write(
                str(folder / file.path.removeprefix(dataset.manifest.at_top(""))), [dataset.read(file)]
            )
        data_files = [{"split": name, "path": f"{name}/data-*.arrow"} for name in splits]
        header = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": data_files}]})
        (folder / CARD_FILE).write_text(_CARD.format(header=header))
        (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    stop_ids = stop_ids_of(each.folder.manifest for each in sources)
    longest = max(each["longest"] for each in splits.values())
    return {"out": out, "splits": splits, "longest": longest, "stop_ids": stop_ids}


def _write_split(folder: Path, documents: Iterable[StoredDocument]) -> dict[str, int]:
    folder.mkdir()
    counts = dict.fromkeys(("documents", "tokens", "longest"), 0)
    names, checksum = list[str](), Checksum()

    def file_number(batch: pa.RecordBatch) -> int:
        return counts["tokens"] // FILE_TOKENS

    for _, of_file in itertools.groupby(_batches(documents), file_number):
        names.append(f"data-{len(names):05d}.arrow")
        with pa.ipc.new_stream(str(folder / names[-1]), _SCHEMA) as writer:
            for batch in of_file:
                writer.write_batch(batch)
                lengths = np.diff(np.frombuffer(batch[0].buffers()[1], np.int32))
                counts["documents"] += len(lengths)
                counts["tokens"] += int(lengths.sum())
                counts["longest"] = max(counts["longest"], int(lengths.max()))
                for buffer in filter(None, itertools.chain(*(column.buffers() for column in batch.columns))):
                    checksum.update(buffer)
    if not names:
        raise ConfigError(
            f"no document begins in the rows that the repeats take of {folder.name}; raise them"
        )
    # `datasets` finds the results of `map` by this fingerprint, so it has to follow the content.
    state: dict[str, Any] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": str(checksum)[-16:],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": folder.name,
    }
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
    return counts


def _without_leak(
    epoch: Sequence[SourceEpoch], split: str, held_out: dict[int, str]
) -> Iterator[StoredDocument]:
    """Validation has to come first. It fills `held_out`: by the hash of a document, its dataset."""
    for source in epoch:
        name = source.folder.location
        for document in _documents(source, split):
            key = xxhash.xxh3_64_intdigest(document.ids.astype(np.uint32).data)
            if split == "validation":
                held_out[key] = name
            elif held_out.get(key, name) != name:
                raise ConfigError(
                    f"{name} trains on a document that {held_out[key]} holds out. Build them as partitions "
                    "of one dataset, or with --dedup-against; or export no validation, with --split train"
                )
            yield document


def _documents(source: SourceEpoch, split_name: str) -> Iterator[StoredDocument]:
    """Each as often as the epoch has the row in which it begins."""
    dataset = Dataset(source.folder)
    split = dataset.split(split_name)
    stretches = list(stretches_of(split, dataset.manifest.settings))
    window = functools.lru_cache(max(len(each.near) for each in stretches))
    open_shard = window(lambda number: dataset.shard(split.files[number]))
    for is_whole in [True] * source.passes + [False] * bool(source.further_rows.any()):
        tokens = 0
        for stretch in stretches:
            for document in documents_of(stretch, open_shard):
                tokens += len(document.ids)
                if is_whole or source.further_rows[stretch.own.start * split.rows_per_shard + document.row]:
                    yield document
        if tokens != split.tokens:
            raise miscounted(dataset)


def _batches(documents: Iterable[StoredDocument]) -> Iterator[pa.RecordBatch]:
    waiting, tokens = [], 0
    for document in documents:
        waiting.append(document)
        if (tokens := tokens + len(document.ids)) >= _BATCH_TOKENS:
            yield _record_batch(waiting)
            waiting, tokens = [], 0
    if waiting:
        yield _record_batch(waiting)


def _record_batch(documents: Sequence[StoredDocument]) -> pa.RecordBatch:
    ids = np.concatenate([each.ids for each in documents]).astype(np.int32)
    masks = [np.ones(len(each.ids), bool) if each.mask is None else each.mask for each in documents]
    labels = np.where(np.concatenate(masks), ids, np.int32(IGNORE_INDEX))
    offsets = pa.py_buffer(np.cumsum([0, *(len(each.ids) for each in documents)], dtype=np.int32))
    flat: list[NDArray[Any]] = [ids, np.ones(len(ids), np.int8), labels]
    columns = [
        pa.Array.from_buffers(kind, len(documents), [None, offsets], children=[numbers_array(values)])
        for kind, values in zip(_SCHEMA.types, flat, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=_SCHEMA)


@contextlib.contextmanager
def _replacing(out: str, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, whose files take their places in `out` once it is filled."""
    if "://" in out:
        raise ConfigError("--out must be a local folder")
    target = Path(out).expanduser().resolve()
    if target.exists() and (target.is_file() or set(os.listdir(target)) - {_PARTIAL}):
        card = target / CARD_FILE
        if not (card.is_file() and _MARK.encode() in card.read_bytes()):
            raise ConfigError(f"{out} exists, and is no export of this format; choose another --out")
        if not overwrite:
            raise ConfigError(f"{out} exists; pass --overwrite to replace it, or choose another --out")
    partial = target / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        Disk().flush([str(path) for path in partial.rglob("*") if path.is_file()])
        # What makes it a dataset goes first and comes last. Other files of the user's stay.
        ours = ["dataset_dict.json", CARD_FILE, "train", "validation", "tokenizer"]
        for name in filter(lambda name: os.path.lexists(target / name), ours):
            (target / name).rename(partial / f"{name}.old")
        for name in filter(lambda name: (partial / name).exists(), reversed(ours)):
            (partial / name).rename(target / name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
