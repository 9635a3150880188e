"""Export a split as one stream of tokens: the .bin files of nanoGPT and llm.c."""

import glob
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.exporting import local_prefix, require_concat, token_stream, written_together
from shardmill.schemas.errors import ConfigError

# llm.c counts a file's tokens in an int32, and some of its descendants hold a whole file in memory.
LLMC_TOKENS_PER_FILE = 100_000_000
# Its header has 256 int32s: these two, the number of tokens, and zeros.
_LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


def export_nanogpt(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """PREFIX.bin: bare uint16."""
    require_concat(dataset)
    if dataset.manifest.dtype != "uint16":
        raise ConfigError(
            f"nanoGPT reads 16-bit ids, and this tokenizer has {dataset.manifest.tokenizer.vocab_size:,}; "
            "use --format llmc or megatron, or build with a smaller vocabulary"
        )
    paths = [Path(f"{local_prefix(prefix.removesuffix('.bin'))}.bin")]
    with written_together(paths, paths, overwrite) as [partial], open(partial, "wb") as file:
        for _, tokens in token_stream(dataset, split):
            file.write(tokens.data)
    return _summary(dataset, split, paths)


def export_llmc(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """PREFIX.bin, or several numbered files. They are of one size, since llm.c refuses a very short one."""
    require_concat(dataset)
    total, prefix = dataset.split(split).tokens, local_prefix(prefix.removesuffix(".bin"))
    count = -(-total // LLMC_TOKENS_PER_FILE)
    single = Path(f"{prefix}.bin")
    paths = [Path(f"{prefix}_{number:06d}.bin") for number in range(count)] if count > 1 else [single]
    earlier = [single, *map(Path, glob.glob(f"{glob.escape(prefix)}_{'[0-9]' * 6}.bin"))]
    bounds = [total * number // count for number in range(count + 1)]

    with written_together(paths, earlier, overwrite) as partials:
        for partial, (start, stop) in zip(partials, itertools.pairwise(bounds), strict=True):
            header = [*_LLMC_MAGIC_AND_VERSION[dataset.manifest.dtype], stop - start, *[0] * 253]
            partial.write_bytes(np.array(header, "<i4").tobytes())
        position = number = 0
        for _, tokens in token_stream(dataset, split):
            while len(tokens):
                taken, tokens = np.split(tokens, [bounds[number + 1] - position])
                with open(partials[number], "ab") as file:
                    file.write(taken.data)
                position += len(taken)
                number += position == bounds[number + 1]
    return _summary(dataset, split, paths)


def _summary(dataset: Dataset, split: str, paths: list[Path]) -> dict[str, Any]:
    layout = dataset.split(split)
    counts = {"documents": layout.documents, "tokens": layout.tokens, "dtype": dataset.manifest.dtype}
    return {"bin": str(paths[0]), "files": list(map(str, paths))} | counts
