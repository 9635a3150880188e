"""Put a split's documents together again from the segments in its shards.

With `concat` a document goes on in the next row. With `best-fit` the pieces of a long one lie anywhere in the
rows of its bucket, and nothing marks the last. So the shards are taken in *stretches*: each gives the
documents that begin in it, and looks for their other segments in the stretches nearby.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.schemas.columns import LOSS_MASK
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.settings import Settings
from shardmill.schemas.shard import Shard, unpack_bits
from shardmill.schemas.splits import Split

STRETCH_TOKENS = 2**24
# In every release a bucket has had about a quarter of this. Padding can double it.
_MOST_BUCKET_TOKENS = 2**27


class Stretch(NamedTuple):
    """By the numbers of the split's files."""

    own: range
    near: range
    """These include its own."""


class StoredDocument(NamedTuple):
    doc_id: int
    row: int
    """In which it begins, counted from the stretch's first."""
    ids: NDArray[Any]
    mask: NDArray[np.bool_] | None


def stretches_of(split: Split, settings: Settings) -> Iterator[Stretch]:
    shard_tokens, files = split.rows_per_shard * settings.max_seq_len, len(split.files)
    size = -(-STRETCH_TOKENS // shard_tokens)
    longest = max((each.up_to for each in split.lengths), default=_MOST_BUCKET_TOKENS)
    reach = longest if settings.packing == "concat" else _MOST_BUCKET_TOKENS + 4 * longest
    # Whole stretches, so that one is near another just if that is near it.
    around = 0 if split.cut_documents == 0 else -(-reach // (size * shard_tokens)) * size
    for first in range(0, files, size):
        own = range(first, min(first + size, files))
        yield Stretch(own, range(max(0, first - around), min(own.stop + around, files)))


def documents_of(
    stretch: Stretch,
    open_shard: Callable[[int], Shard],
    need_rows: Callable[[Shard, int, NDArray[np.int64]], None] = lambda shard, number, rows: None,
) -> Iterator[StoredDocument]:
    """In the order in which they begin. A shard that is only near may lack its ids until `need_rows`."""
    own = {number: open_shard(number) for number in stretch.own}
    begun = np.concatenate([_doc_ids(shard, is_first=True) for shard in own.values()])
    strays = np.concatenate([_doc_ids(shard, is_first=False) for shard in own.values()])
    later: dict[int, list[tuple[int, Shard, int, int]]] = collections.defaultdict(list)
    for number in stretch.near:
        shard = own.get(number) or open_shard(number)
        strays = strays[~np.isin(strays, _doc_ids(shard, is_first=True))]
        lists = shard.lists
        ours = np.flatnonzero(lists["doc_offsets"] > 0)
        ours = ours[np.isin(lists["doc_ids"][ours], begun)]
        starts = shard.segment_starts()[ours]
        if len(ours) and number not in own:
            need_rows(shard, number, np.unique(starts // shard.input_ids.shape[1]))
        columns = (lists[name][ours].tolist() for name in ("doc_ids", "doc_offsets", "doc_lengths"))
        for doc_id, offset, length, start in zip(*columns, starts.tolist(), strict=True):
            later[doc_id].append((offset, shard, start, length))
    if len(strays):  # The stretch in which it begins would give it short.
        raise _in_pieces(strays.item(0))

    first_row = 0
    for shard in own.values():
        firsts, (rows, row_length) = shard.lists["doc_offsets"] == 0, shard.input_ids.shape
        found = (shard.lists["doc_ids"], shard.segment_starts(), shard.lists["doc_lengths"])
        for doc_id, start, length in zip(*(each[firsts].tolist() for each in found), strict=True):
            segments = [(0, shard, start, length), *sorted(later.pop(doc_id, ()), key=lambda each: each[0])]
            yield StoredDocument(doc_id, first_row + start // row_length, *_joined(doc_id, segments))
        first_row += rows


def _doc_ids(shard: Shard, is_first: bool) -> NDArray[np.uint64]:
    """Of its first segments, or of the others."""
    return np.asarray(shard.lists["doc_ids"][(shard.lists["doc_offsets"] == 0) == is_first])


def _joined(
    doc_id: int, segments: list[tuple[int, Shard, int, int]]
) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    ids, masks, tokens = [], [], 0
    for offset, shard, start, length in segments:
        if offset != tokens:
            raise _in_pieces(doc_id)
        tokens += length
        ids.append(shard.input_ids.reshape(-1)[start : start + length])
        if (bits := shard.flags.get(LOSS_MASK.name)) is not None:
            own_bytes = bits[None, start // 8 : (start + length) // 8 + 1]
            masks.append(unpack_bits(own_bytes, start % 8 + length)[0, start % 8 :])
    return np.concatenate(ids), np.concatenate(masks) if masks else None


def _in_pieces(doc_id: int) -> DatasetError:
    return DatasetError(
        f"the segments of document {doc_id:,} cannot all be found; check the dataset with `shardmill "
        "verify`. If it is whole, they lie too far apart: build from its corpus"
    )
