"""What the manifest does not record, measured on some shards: tokens by source file, and bytes per token."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder

SAMPLED_BYTES = 2**29
_DECODED_TOKENS = 2**18


class TokenSample(NamedTuple):
    is_whole: bool
    """Whether every shard of the split was read."""
    tokens_by_file: NDArray[np.float64]
    """In the order of sources.arrow."""
    decoded_tokens: int
    """Without special tokens, such as EOS."""
    decoded_bytes: int


def sample_tokens(dataset: Dataset, decoder: Decoder, split_name: str) -> TokenSample:
    every = [file for split in dataset.splits_named(split_name).values() for file in split.files]
    count = min(len(every), max(1, SAMPLED_BYTES * len(every) // sum(file.size for file in every)))
    files, first_ids = (
        [every[len(every) * number // count] for number in range(count)],
        dataset.sources.first_doc_ids,
    )
    rows = sum(file.rows for file in files)
    stride = max(1, rows * dataset.manifest.settings.max_seq_len // _DECODED_TOKENS)
    by_file, tokens, size, first_row = np.zeros(len(first_ids)), 0, 0, 0
    for file in files:
        shard = dataset.shard(file)
        lengths, doc_ids = shard.lists["doc_lengths"], shard.lists["doc_ids"]
        np.add.at(by_file, first_ids.searchsorted(doc_ids, "right") - 1, lengths)
        for row in range(-first_row % stride, file.rows, stride):
            ids = decoder.ordinary(shard.input_ids[row, : shard.filled[row]].tolist())
            tokens, size = tokens + len(ids), size + len(decoder.text(ids).encode())
        first_row += file.rows
    return TokenSample(count == len(every), by_file, tokens, size)
