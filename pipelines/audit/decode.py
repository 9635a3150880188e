"""Rows as text, with each segment's origin."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.schemas.columns import LOSS_MASK
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import plural


@dataclass(frozen=True)
class TextRun:
    text: str
    special_id: int | None
    """Set if the span is one special token."""
    is_trained: bool | None = None
    """None in a dataset without masks."""


@dataclass(frozen=True)
class Segment:
    doc_id: int
    file: str
    record: int
    offset: int
    length: int
    text: str
    """Without the BOS and EOS that the build added."""
    spans: list[TextRun]

    def heading(self) -> str:
        tokens = f"{self.offset:,} to {self.offset + self.length - 1:,}"
        return f"tokens {tokens} of document {self.doc_id}: {self.file}, record {self.record}"


@dataclass(frozen=True)
class Row:
    row: int
    shard: str
    segments: list[Segment]
    padding: int


class Decoder:
    def __init__(self, dataset: Dataset) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ConfigError("showing text needs the tokenizers library; pip install tokenizers") from None
        self._dataset, identity = dataset, dataset.manifest.tokenizer
        definition = dataset.read(identity.definition()).to_pybytes().decode()
        tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x, or 0.23
        self._special = {each["id"] for each in json.loads(definition)["added_tokens"] if each["special"]}
        self._special |= {identity.bos_id, identity.eos_id}

    def row(self, split: str, index: int, partition: Dataset | None = None) -> Row:
        """`partition` is another of the same build, which has the same tokenizer and source files."""
        file, shard, row = (partition or self._dataset).row(split, index)
        values = {name: each.tolist() for name, each in shard.row(row).items()}
        ids, segments, start = values["input_ids"], [], 0
        mask = values.get(LOSS_MASK.name) or [None] * len(ids)
        for length, doc_id, offset in zip(
            values["doc_lengths"], values["doc_ids"], values["doc_offsets"], strict=True
        ):
            own = slice(start, start + length)
            segments.append(self._segment(doc_id, offset, ids[own], mask[own]))
            start += length
        return Row(index, file.path, segments, len(ids) - start)

    def _segment(self, doc_id: int, offset: int, ids: list[int], mask: Sequence[bool | None]) -> Segment:
        spans = []
        kinds = zip((each if each in self._special else None for each in ids), mask, strict=True)
        for (special_id, is_trained), run in itertools.groupby(
            zip(kinds, ids, strict=True), lambda each: each[0]
        ):
            tokens = [id_ for _, id_ in run]
            if special_id is None:
                spans.append(TextRun(self.text(tokens), None, is_trained))
            else:
                spans += [TextRun(self.text([special_id]), special_id, is_trained)] * len(tokens)
        manifest = self._dataset.manifest
        first = bool(manifest.settings.bos and not offset)
        stop = len(ids) - (manifest.settings.eos and ids[-1] == manifest.tokenizer.eos_id)
        place = self._dataset.sources.locate(doc_id)
        return Segment(doc_id, *place, offset, len(ids), self.text(ids[first:stop]), spans)

    def ordinary(self, ids: list[int]) -> list[int]:
        return [each for each in ids if each not in self._special]

    def text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def row_lines(row: Row, most_characters: int | None = None) -> list[str]:
    lines = [line for segment in row.segments for line in segment_lines(segment, most_characters)]
    return [*lines, f"  padding: {plural(row.padding, 'token')}"]


def segment_lines(segment: Segment, most_characters: int | None = None) -> list[str]:
    """Every line of the corpus starts with a bar, so none can pass for one of ours."""
    if segment.spans[0].is_trained is not None:
        return [f"  {segment.heading()}", *_masked_lines(segment, most_characters)]
    lines, left = [f"  {segment.heading()}"], most_characters or sys.maxsize
    for at, span in enumerate(segment.spans):
        text = span.text[:left]
        if span.special_id is not None and (left > 0 or at == len(segment.spans) - 1):
            lines.append(f"    special token {span.special_id}: {span.text}")
        elif left > 0:
            lines += [f"    | {line}" for line in text.split("\n")]
        if 0 < left <= len(span.text) and (text != span.text or segment.spans[at + 2 :]):
            lines.append("    ...")
        left = max(0, left - len(span.text))
    return lines


def _masked_lines(segment: Segment, most_characters: int | None) -> Iterator[str]:
    """A long stretch loses its middle, since its two ends show whether the mask is right."""
    for is_trained, spans in itertools.groupby(segment.spans, lambda span: span.is_trained):
        text, half = "".join(span.text for span in spans), (most_characters or sys.maxsize) // 2
        label = "trained" if is_trained else ""
        for at, part in enumerate([text] if len(text) <= 2 * half else [text[:half], text[-half:]]):
            if at:
                yield f"    {label:7} ..."
            lines = part.replace("\n", "\\n\n").removesuffix("\n").split("\n")
            yield from (f"    {label:7} | {line}" for line in lines)
