"""Rows as text, with each segment's origin."""

import itertools
import json
import sys
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import plural


@dataclass(frozen=True)
class Span:
    text: str
    special_id: int | None
    """Set if the span is one special token."""


@dataclass(frozen=True)
class Segment:
    doc_id: int
    file: str
    record: int
    offset: int
    length: int
    text: str
    """Without the BOS and EOS that the build added."""
    spans: list[Span]

    def heading(self) -> str:
        tokens = f"{self.offset:,} to {self.offset + self.length - 1:,}"
        return f"document {self.doc_id}, its tokens {tokens}: {self.file}, record {self.record}"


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

    def row(self, split: str, index: int) -> Row:
        file, shard, row = self._dataset.row(split, index)
        ids, segments, start = shard.input_ids[row], [], 0
        for length, doc_id, offset in zip(*(column.tolist() for column in shard.segments(row)), strict=True):
            segments.append(self._segment(doc_id, offset, ids[start : start + length].tolist()))
            start += length
        return Row(index, file.path, segments, len(ids) - start)

    def _segment(self, doc_id: int, offset: int, ids: list[int]) -> Segment:
        spans = []
        for special_id, run in itertools.groupby(ids, lambda each: each if each in self._special else None):
            tokens = list(run)
            if special_id is None:
                spans.append(Span(self.text(tokens), None))
            else:
                spans += [Span(self.text([special_id]), special_id)] * len(tokens)
        manifest = self._dataset.manifest
        first = bool(manifest.settings.bos and not offset)
        stop = len(ids) - (manifest.settings.eos and ids[-1] == manifest.tokenizer.eos_id)
        place = self._dataset.sources.locate(doc_id)
        return Segment(doc_id, *place, offset, len(ids), self.text(ids[first:stop]), spans)

    def text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def row_lines(row: Row, most_characters: int | None = None) -> list[str]:
    """Every line of the corpus starts with a bar, so none can pass for one of ours."""
    lines = []
    for segment in row.segments:
        lines.append(f"  {segment.heading()}")
        left = most_characters or sys.maxsize
        for at, span in enumerate(segment.spans):
            text = span.text[:left]
            if span.special_id is not None and (left > 0 or at == len(segment.spans) - 1):
                lines.append(f"    special token {span.special_id}: {span.text}")
            elif left > 0:
                lines += [f"    | {line}" for line in text.split("\n")]
            if 0 < left <= len(span.text) and (text != span.text or segment.spans[at + 2 :]):
                lines.append("    ...")
            left = max(0, left - len(span.text))
    return [*lines, f"  padding: {plural(row.padding, 'token')}"]
