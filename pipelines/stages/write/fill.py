"""Fill shards' rows with their buckets' tokens, one shard at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.part_file import Entries, Tokens, read_tokens
from shardmill.pipelines.stages.pack.packing import Segments, pack_concat
from shardmill.pipelines.stages.pack.rows import read_segments
from shardmill.pipelines.stages.plan.buckets import Bucket
from shardmill.schemas.columns import INPUT_IDS, Values


class Filled(NamedTuple):
    """One shard's rows end to end, and the segments in them."""

    values: Values
    starts: NDArray[np.int64]
    """The token at which each segment starts."""
    begun: Entries
    """The documents whose first segment is here."""
    with_special_tokens: int
    """How many of those have special tokens that came from their text."""


class _Placed(NamedTuple):
    """What these shards hold of one bucket."""

    segments: Segments
    entries: Entries
    tokens: Tokens

    def between(self, start: int, stop: int) -> "_Placed":
        return self._replace(segments=self.segments.window(-start, stop - start))

    def begun(self, start: int, stop: int) -> Iterator[memoryview]:
        """The tokens of each document whose first segment lies between these."""
        segments = self.between(start, stop).segments
        documents = segments.document[segments.offset == 0]
        yield from self.tokens.views(documents, self.entries["length"][documents])


def fill_shards(
    context: BuildContext, buckets: Iterable[tuple[Bucket, int]], rows: Sequence[int]
) -> Iterator[Filled]:
    """Shards of so many `rows`, from buckets that start at these tokens of the first shard.

    A shard's tokens last only until the next is asked for: fresh memory costs as much as the copying.
    """
    row_length = context.settings.max_seq_len
    unsplittable = set(context.tokenizer.unsplittable if context.kind.encodes_text else ())
    padded_from = -row_length if context.settings.packing == "concat" else 0
    buffer = np.empty(max(rows) * row_length, context.part_dtype)
    coming = (_place(context, bucket, origin, sum(rows) * row_length) for bucket, origin in buckets)
    placed, stop = next(coming, None), 0
    for count in rows:
        start, stop = stop, stop + count * row_length
        block, found, special = buffer[: stop - start], [], 0
        block[padded_from:].fill(context.tokenizer.identity.pad_id)
        while placed:
            found.append(_copy(context, placed.between(start, stop), block))
            if unsplittable:
                special += sum(not unsplittable.isdisjoint(ids) for ids in placed.begun(start, stop))
            if placed.segments.start[-1] >= stop:
                break
            placed = None  # Its tokens go before the next bucket's come.
            placed = next(coming, None)
        values = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        starts, begun = values.pop("starts"), values.pop("begun")
        for column in context.columns:
            if column.bit:
                values[column.name] = (block & np.uint32(column.bit)).astype(bool)
                block &= ~np.uint32(column.bit)
        yield Filled(values | {INPUT_IDS.name: block}, starts, begun, special)


def _place(context: BuildContext, bucket: Bucket, origin: int, size: int) -> _Placed:
    documents, lengths = bucket.read(context)
    if context.settings.packing == "concat":
        segments = pack_concat(lengths, origin, size, context.settings.max_seq_len)
    else:
        segments = read_segments(context, bucket, origin, size)
    needed, which = np.unique(segments.document, return_inverse=True)
    documents = documents.take(needed)
    return _Placed(
        segments._replace(document=which), documents.entries, read_tokens(documents, context.part_dtype)
    )


def _copy(context: BuildContext, placed: _Placed, block: NDArray[Any]) -> Values:
    """Put each segment in its place, with the markers. Gives the segments' columns, `starts` and `begun`."""
    (document, offset, length, start), entries = placed.segments, placed.entries
    identity, bos = context.tokenizer.identity, int(bool(context.settings.bos))
    whole, opens = entries["length"][document].astype(np.int64), offset == 0
    if bos:
        block[start[opens]] = identity.bos_id
    if context.settings.eos:
        closes = offset + length == whole + context.markers
        block[(start + length - 1)[closes]] = identity.eos_id

    first = np.clip(offset - bos, 0, whole)
    size = np.clip(offset + length - bos, 0, whole) - first
    placed.tokens.copy(document, first, size, block, start + bos * opens)
    values = {each.name: entries[each.field][document] for each in context.columns if each.per == "document"}
    return values | {
        "doc_lengths": length,
        "doc_offsets": offset,
        "starts": start,
        "begun": entries[document[opens]],
    }
