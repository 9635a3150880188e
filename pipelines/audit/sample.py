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
    """Whether every shard of train was read."""
    tokens_by_file: NDArray[np.float64]
    """In the order of sources.arrow."""
    decoded_tokens: int
    """Without special tokens, such as EOS."""
    decoded_bytes: int


def sample_tokens(dataset: Dataset, decoder: Decoder) -> TokenSample:
    split, first_ids = dataset.split("train"), dataset.sources.first_doc_ids
    count = min(len(split.files), max(1, SAMPLED_BYTES // split.files[0].size))
    files = [split.files[len(split.files) * number // count] for number in range(count)]
    rows = sum(file.rows for file in files)
    stride = max(1, rows * dataset.manifest.settings.max_seq_len // _DECODED_TOKENS)
    by_file, tokens, size, first_row = np.zeros(len(first_ids)), 0, 0, 0
    for file in files:
        shard = dataset.shard(file)
        lengths, doc_ids, _ = shard.columns
        np.add.at(by_file, first_ids.searchsorted(doc_ids, "right") - 1, lengths)
        for row in range(-first_row % stride, file.rows, stride):
            ids = decoder.ordinary(shard.input_ids[row, : shard.filled[row]].tolist())
            tokens, size = tokens + len(ids), size + len(decoder.text(ids).encode())
        first_row += file.rows
    return TokenSample(count == len(split.files), by_file, tokens, size)
