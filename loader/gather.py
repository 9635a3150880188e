"""Copy each batch's rows out of the shards, as they are stored.

Batches are gathered in *bundles*, which share the cost of visiting each shard.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.reader import ShardReader
from shardmill.schemas.columns import LOSS_MASK
from shardmill.schemas.shard import Bits, Shard

BUNDLE_ROWS = 1024

Indices = NDArray[np.int64]


class BatchKeys(NamedTuple):
    keys: list[int]
    """Of one batch's rows."""
    prefetch: Callable[[Sequence[ShardReader]], None] | None = None
    """To be called first, in the process that gathers the batch."""


class Rows(NamedTuple):
    """Narrow, and so cheap to send between processes."""

    keys: list[int]
    input_ids: NDArray[np.unsignedinteger]
    filled: list[int]
    """Each row's tokens, padding aside."""
    segment_ends: Indices | None
    """Counted through the whole batch. A row's padding is a segment too."""
    loss_mask: Bits | None = None


class _Groups(NamedTuple):
    """A bundle's rows of one shard are a *group*."""

    visits: list[list[int]]
    """For each group: its source, its shard's number, and its first and stop in `targets`."""
    targets: Indices
    """The rows' places in the bundle, sorted by shard."""
    rows: Indices
    """Each row's number in its shard."""
    groups: list[int]
    """Each row's group."""


class _Located(NamedTuple):
    """Where a bundle's rows lie."""

    buffers: list[memoryview]
    """Each group's tokens."""
    viewed: list[Shard | None]
    """The shard whose map that buffer is, unless it is a copy."""
    groups: list[int]
    """Each row's group."""
    starts: list[int]
    """Each row's place in its group's buffer."""
    filled: list[int]
    masks: Bits | None
    segment_ends: Indices | None


def in_bundles(batches: Iterator[BatchKeys], most_rows: int, workers: int = 1) -> Iterator[list[BatchKeys]]:
    """Rounds of a bundle for each worker, in which the workers take the batches in turn."""
    for first in batches:
        size = 1 if first.prefetch else max(1, most_rows // max(1, len(first.keys)))
        taken = [first, *itertools.islice(batches, size * workers - 1)]
        yield from filter(None, (taken[worker::workers] for worker in range(workers)))


class Gatherer:
    def __init__(self, readers: Sequence[ShardReader], with_segments: bool) -> None:
        """`readers` have one tokenizer and row length, and are numbered as in the row keys."""
        self._readers, self._with_segments, self.row_length = readers, with_segments, readers[0].max_seq_len
        self._layouts = np.array([(each.split.rows_per_shard, each.split.num_shards) for each in readers])
        self._has_masks = any(each.manifest.settings.has_masks for each in readers)

    def gather(self, batches: Iterator[BatchKeys]) -> Iterator[Rows]:
        return itertools.chain.from_iterable(map(self.gather_bundle, in_bundles(batches, BUNDLE_ROWS)))

    def gather_bundle(self, bundle: Sequence[BatchKeys]) -> Iterator[Rows]:
        """An empty list of keys gives one row of padding, so that a rank always has a batch."""
        for batch in bundle:
            if batch.prefetch:
                batch.prefetch(self._readers)
        manifest, length, stop = self._readers[0].manifest, self.row_length, 0
        dtype, key_lists = np.dtype(manifest.dtype), [batch.keys for batch in bundle]
        located = self._locate(np.fromiter(itertools.chain(*key_lists), np.int64))
        buffers, viewed, groups, starts, filled, masks, ends = located
        for keys in key_lists:
            start, stop = stop, stop + len(keys)
            if not keys:
                padding = np.full((1, length), manifest.tokenizer.pad_id, dtype)
                yield Rows(keys, padding, [0], None if ends is None else np.array([length]))
                continue
            # Views are made a batch at a time: a whole bundle's would wake the garbage collector.
            own = groups[start:stop]
            views = [
                buffers[group][at : at + length] for group, at in zip(own, starts[start:stop], strict=True)
            ]
            input_ids = np.ndarray((len(keys), length), dtype, bytearray().join(views))
            for shard in filter(None, map(viewed.__getitem__, set(own))):
                shard.check_header()
            own_ends, own_masks = None, None if masks is None else masks[start:stop]
            if ends is not None:
                first, last = ends.searchsorted((start * length, stop * length), "right")
                own_ends = ends[first:last] - start * length
            yield Rows(keys, input_ids, filled[start:stop], own_ends, own_masks)

    def _locate(self, keys: Indices) -> _Located:
        """After a resume on fewer ranks nearly every row has a shard of its own, so a visit must be cheap."""
        length, masks = self.row_length, None
        visits, targets, rows, groups = self._by_shard(keys)
        buffers: list[memoryview] = []
        viewed: list[Shard | None] = []
        tokens_in_rows, starts, ends = [], rows * length, [np.arange(1, len(keys) + 1) * length]
        if self._has_masks:
            masks = np.full((len(keys), -(-length // 8)), 0xFF, np.uint8)  # A plain row trains every token.
        # A view would keep a shard mapped after its reader has let go of it.
        visited = collections.Counter(source for source, *_ in visits)
        may_view = all(count <= self._readers[source].folder.most_open for source, count in visited.items())
        for source, number, first, stop in visits:
            shard, own = self._readers[source].shard(number), targets[first:stop]
            tokens_in_rows.append(shard.index.filled)
            if may_view and isinstance(shard, Shard):
                buffers.append(shard.tokens)
                viewed.append(shard)
            else:
                buffers.append(shard.copy_ids(rows[own]).reshape(-1).data)
                viewed.append(None)
                starts[own] = range(0, len(own) * length, length)
            if masks is not None and LOSS_MASK.name in shard.flags:
                masks[own] = shard.copy_flags(LOSS_MASK.name, rows[own])
            if self._with_segments:
                ends.append(shard.index.segment_ends(rows[own], own * length))
        filled = [tokens_in_rows[group].item(row) for group, row in zip(groups, rows.tolist(), strict=True)]
        segment_ends = None
        if self._with_segments:
            ordered = np.sort(np.concatenate(ends))
            segment_ends = ordered[np.diff(ordered, prepend=0) > 0]
        return _Located(buffers, viewed, groups, starts.tolist(), filled, masks, segment_ends)

    def _by_shard(self, keys: Indices) -> _Groups:
        targets = keys.argsort()
        if not len(keys):
            return _Groups([], targets, keys, [])
        sources, indices = source_and_row(keys)
        rows_per_shard, num_shards = self._layouts[sources].T
        numbers = np.minimum(indices // rows_per_shard, num_shards)
        is_first = (np.diff(numbers[targets], prepend=-1) | np.diff(sources[targets], prepend=-1)) != 0
        firsts = np.flatnonzero(is_first)
        leaders, stops = targets[firsts], np.append(firsts[1:], len(keys))
        visits = np.stack([sources[leaders], numbers[leaders], firsts, stops], axis=1)
        # In the order of use, since a reader lets go of the shard that it has not been asked for longest.
        order, groups = np.maximum.reduceat(targets, firsts).argsort(), np.empty_like(targets)
        groups[targets] = order.argsort()[is_first.cumsum() - 1]
        return _Groups(visits[order].tolist(), targets, indices - numbers * rows_per_shard, groups.tolist())
