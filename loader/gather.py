"""Copy each batch's rows out of the shards, as they are stored.

Batches are gathered in *bundles*, which share the cost of visiting each shard.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.reader import ShardReader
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


class _Located(NamedTuple):
    """Where a bundle's rows lie."""

    places: list[int]
    """Of each row in the other lists, which are sorted by shard."""
    buffers: list[memoryview]
    starts: list[int]
    """In the row's buffer."""
    viewed: list[Shard | None]
    """The shard whose map the buffer is, unless it is a copy."""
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
        all_places, buffers, starts, viewed, filled, masks, ends = located
        for keys in key_lists:
            start, stop = stop, stop + len(keys)
            if not keys:
                padding = np.full((1, length), manifest.tokenizer.pad_id, dtype)
                yield Rows(keys, padding, [0], None if ends is None else np.array([length]))
                continue
            # Views are made a batch at a time: a whole bundle's would wake the garbage collector.
            places = all_places[start:stop]
            views = [buffers[place][starts[place] : starts[place] + length] for place in places]
            input_ids = np.ndarray((len(keys), length), dtype, bytearray().join(views))
            for shard in filter(None, {viewed[place] for place in places}):
                shard.check_header()
            own_ends, own_masks = None, None if masks is None else masks[start:stop]
            if ends is not None:
                first, last = ends.searchsorted((start * length, stop * length), "right")
                own_ends = ends[first:last] - start * length
            yield Rows(keys, input_ids, [filled[place] for place in places], own_ends, own_masks)

    def _locate(self, keys: Indices) -> _Located:
        """After a resume on fewer ranks nearly every row has a shard of its own, so a visit must be cheap."""
        length = self.row_length
        buffers: list[Any] = [None] * len(keys)
        viewed: list[Any] = [None] * len(keys)
        filled, ends = [0] * len(keys), [np.arange(1, len(keys) + 1) * length]
        (groups, all_rows, all_targets), masks = self._by_shard(keys), None
        if any(reader.manifest.has_masks for reader in self._readers):
            masks = np.full((len(keys), -(-length // 8)), 0xFF, np.uint8)  # A plain row trains every token.
        # A view would keep a shard mapped after its reader has let go of it.
        may_view = len(groups) <= min(reader.folder.most_open for reader in self._readers)
        rows, starts = all_rows.tolist(), (all_rows * length).tolist()
        for source, number, first, stop in groups:
            shard, count = self._readers[source].shard(number), stop - first
            if may_view and isinstance(shard, Shard):
                buffers[first:stop], viewed[first:stop] = [shard.tokens] * count, [shard] * count
            else:
                buffers[first:stop] = [shard.copy_ids(all_rows[first:stop]).reshape(-1).data] * count
                starts[first:stop] = range(0, count * length, length)
            filled[first:stop] = map(shard.index.filled.item, rows[first:stop])
            if masks is not None and (own := shard.copy_masks(all_rows[first:stop])) is not None:
                masks[all_targets[first:stop]] = own
            if self._with_segments:
                ends.append(shard.index.segment_ends(all_rows[first:stop], all_targets[first:stop] * length))
        places, segment_ends = np.empty_like(all_targets), None
        places[all_targets] = np.arange(len(keys))
        if self._with_segments:
            ordered = np.sort(np.concatenate(ends))
            segment_ends = ordered[np.diff(ordered, prepend=0) > 0]
        return _Located(places.tolist(), buffers, starts, viewed, filled, masks, segment_ends)

    def _by_shard(self, keys: Indices) -> tuple[list[list[int]], Indices, Indices]:
        """Each row's place in its shard and in `keys`, sorted by shard.

        Before those, for each shard: its source, its number, and its first and stop among the sorted rows.
        """
        targets = keys.argsort()
        if not len(keys):
            return [], keys, targets
        sources, rows = source_and_row(keys[targets])
        rows_per_shard, num_shards = self._layouts[sources].T
        numbers = np.minimum(rows // rows_per_shard, num_shards)
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1) | np.diff(sources, prepend=-1))
        groups = np.stack(
            [sources[firsts], numbers[firsts], firsts, np.append(firsts[1:], len(keys))], axis=1
        )
        # In the order of use, since a reader lets go of the shard that it has not been asked for longest.
        order = np.maximum.reduceat(targets, firsts).argsort()
        return groups[order].tolist(), rows - numbers * rows_per_shard, targets
