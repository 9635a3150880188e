"""Export a split as one stream of tokens: the .bin files of nanoGPT and llm.c."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.exporting import (
    local_prefix,
    require_concat,
    token_stream,
    total_of,
    written_together,
)
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.other_formats import LLMC_HEADER_BYTES, LLMC_MAGIC_AND_VERSION

# llm.c counts a file's tokens in an int32, and some of its descendants hold a whole file in memory.
LLMC_TOKENS_PER_FILE = 100_000_000


def export_nanogpt(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """PREFIX.bin: bare uint16."""
    require_concat(dataset)
    if dataset.manifest.dtype != "uint16":
        raise ConfigError(
            f"nanoGPT reads 16-bit ids, and this tokenizer has {dataset.manifest.tokenizer.vocab_size:,}; "
            "use --format llmc or megatron, or build with a smaller vocabulary"
        )
    paths = [Path(f"{local_prefix(prefix.removesuffix('.bin'))}.bin")]
    with written_together(paths, _with_index(paths[0]), overwrite) as [partial], open(partial, "wb") as file:
        for _, tokens in token_stream(dataset, split):
            file.write(tokens.data)
    return _summary(dataset, split, paths)


def export_llmc(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """PREFIX.bin, or several numbered files. They are alike in size, since llm.c refuses a short one."""
    require_concat(dataset)
    total, prefix = total_of(dataset, split).tokens, local_prefix(prefix.removesuffix(".bin"))
    count = -(-total // LLMC_TOKENS_PER_FILE)
    single = Path(f"{prefix}.bin")
    paths = [Path(f"{prefix}_{number:06d}.bin") for number in range(count)] if count > 1 else [single]
    earlier = [*_with_index(single), *map(Path, glob.glob(f"{glob.escape(prefix)}_{'[0-9]' * 6}.bin"))]
    dtype = np.dtype(dataset.manifest.dtype)

    with written_together(paths, earlier, overwrite) as partials:
        for partial in partials:
            partial.write_bytes(bytes(LLMC_HEADER_BYTES))
        for number, tokens in _by_file(
            dataset, split, [total * each // count for each in range(1, count + 1)]
        ):
            with open(partials[number], "ab") as file:
                file.write(tokens.data)
        for partial in partials:
            written = (partial.stat().st_size - LLMC_HEADER_BYTES) // dtype.itemsize
            with open(partial, "r+b") as file:
                file.write(np.array([*LLMC_MAGIC_AND_VERSION[dtype.name], written], "<i4").data)
    return _summary(dataset, split, paths)


def _with_index(path: Path) -> list[Path]:
    """An index of Megatron's that stayed beside the new file would be taken for its own."""
    return [path, path.with_suffix(".idx")]


def _by_file(dataset: Dataset, split: str, bounds: list[int]) -> Iterator[tuple[int, NDArray[Any]]]:
    """The tokens, each stretch with its file's number.

    A file ends with the document that its bound is in, unless that would leave the next under half its size.
    """
    position = number = 0
    for shard, tokens in token_stream(dataset, split):
        starts = position + shard.segment_starts()[shard.lists["doc_offsets"] == 0]
        while number + 1 < len(bounds):
            latest = (bounds[number] + bounds[number + 1]) // 2
            end = int(starts[starts >= bounds[number]].min(initial=latest))
            if end >= position + len(tokens):
                break
            yield number, tokens[: end - position]
            tokens, position, number = tokens[end - position :], end, number + 1
        yield number, tokens
        position += len(tokens)


def _summary(dataset: Dataset, split: str, paths: list[Path]) -> dict[str, Any]:
    layout = total_of(dataset, split)
    counts = {"documents": layout.documents, "tokens": layout.tokens, "dtype": dataset.manifest.dtype}
    return {"bin": str(paths[0]), "files": list(map(str, paths))} | counts
