"""`verify --source`: tokenize a sample of the original documents with the reference, and compare."""

import collections
import itertools
import operator
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.permute import permute
from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.verify import Problem, Segment
from shardmill.pipelines.flags import make_config
from shardmill.pipelines.sources.base import Piece, Skip, describe_skip
from shardmill.pipelines.sources.registry import build_text_source, listing_of
from shardmill.pipelines.stages.reading import SURROGATE
from shardmill.pipelines.tokenizer import load_frozen, reference_ids
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError, SourceError
from shardmill.schemas.hashing import derive_key
from shardmill.schemas.manifest import TOKENIZER_FOLDER

# A record is found by reading its file up to it, so all those drawn lie within about this many.
_MOST_RECORDS_READ = 1_000_000
_READING = (
    "data_source",
    "dataset_name",
    "dataset_config",
    "dataset_split",
    "text_column",
    "encoding",
    "text_unit",
    "format",
    "quoting",
)


class Sample:
    """Some records of the corpus, read anew."""

    def __init__(
        self, dataset: Dataset, corpus: list[str], config_file: str | None, size: int, seed: int
    ) -> None:
        self._dataset, self.doc_ids = dataset, _draw(dataset, size, seed)
        self._config = _source_config(dataset, corpus, config_file)
        try:
            self._source = build_text_source(self._config)
        except SourceError as error:
            raise SourceError(f"{error}\nIf the corpus has moved, name it after --source") from None
        self.compared = 0

    def compare(self, segments: list[Segment]) -> Iterator[Problem]:
        manifest, sources = self._dataset.manifest, self._dataset.sources
        if self._source.source_fingerprint() != manifest.source.fingerprint:
            message = (
                "the corpus has other files, sizes or reading settings than the one that was built. Name all "
                "of it, and without build.json give --config with the build's text_column and the like"
            )
            yield Problem("source", message)
            return
        stored: dict[int, list[int]] = collections.defaultdict(list)
        for doc_id, offset, ids in sorted(segments):
            stored[doc_id] += ids if offset == len(stored[doc_id]) else [-1]
        texts, refusals = self._read(set(map(sources.locate, stored)))
        for file, (_, cause) in refusals.items():
            advice = "The build did not pass over this record, so it may have stored it wrongly"
            yield Problem(file, f"{cause}. {advice}; build again with --overwrite")
        tokenizer = _reference(self._dataset)
        for doc_id in self.doc_ids.tolist():
            file, record = sources.locate(doc_id)
            if file in refusals and record >= refusals[file][0]:
                continue  # From there on, the build may have numbered the records differently.
            if (file, record) not in texts:
                yield Problem(file, f"{file}, record {record} is not in the corpus")
            elif doc_id in stored or "validation_copy" not in manifest.counts.skipped:
                self.compared += 1
                expected, actual = self._ids(tokenizer, texts[file, record]), stored.get(doc_id, [])
                if expected != actual:
                    at = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, expected, actual)))
                    yield Problem(
                        file,
                        f"{file}, record {record} gives {len(expected):,} tokens, and document {doc_id} has "
                        f"{len(actual):,}; they differ from token {at:,} on",
                    )

    def _read(
        self, stored: set[tuple[str, int]]
    ) -> tuple[dict[tuple[str, int], str | Skip], dict[str, tuple[int, str]]]:
        """The drawn records, and of each file the first that is refused now and was not then, and why."""
        skipped = self._dataset.manifest.counts.skipped
        wanted = collections.defaultdict(set)
        for file, record in map(self._dataset.sources.locate, self.doc_ids.tolist()):
            wanted[file].add(record)
        pieces = itertools.chain.from_iterable(listing_of(self._source, self._config).tasks)
        texts: dict[tuple[str, int], str | Skip] = {}
        refusals: dict[str, tuple[int, str]] = {}
        for file, of_file in itertools.groupby(pieces, lambda piece: piece.name):
            numbers = wanted.pop(file, set())
            records = itertools.islice(_records(of_file), max(numbers, default=0))
            for number, (piece, index, position, text) in enumerate(records, 1):
                if (
                    isinstance(text, Skip)
                    and text.is_error
                    and (text.fate.name.lower() not in skipped or (file, number) in stored)
                ):
                    refusals[file] = number, describe_skip(text, piece, index, position)
                    break
                if number in numbers:
                    texts[file, number] = text
            if not wanted:
                break
        return texts, refusals

    def _ids(self, tokenizer: Any, text: str | Skip) -> list[int]:
        if isinstance(text, Skip) or not text:
            return []
        settings, identity = self._dataset.manifest.settings, self._dataset.manifest.tokenizer
        encoded = reference_ids(
            tokenizer, settings.special_tokens == "parse", [SURROGATE.sub("\ufffd", text)]
        )
        eos_id = identity.eos_id if settings.eos_token else tokenizer.eos_token_id
        ids = [tokenizer.bos_token_id] * bool(settings.bos) + encoded.ids.tolist() + [eos_id] * settings.eos
        return list(ids[: settings.max_seq_len] if settings.packing == "pad" else ids)


def _records(pieces: Iterable[Piece]) -> Iterator[tuple[Piece, int, int, str | Skip]]:
    for piece in pieces:
        for index, (position, text) in enumerate(piece.records(lambda size: None)):
            yield piece, index, position, text


def _draw(dataset: Dataset, size: int, seed: int) -> NDArray[np.uint64]:
    records, first_ids = dataset.manifest.counts.records, dataset.sources.first_doc_ids
    ids = permute(np.arange(min(size, records)), records, derive_key("sample", seed)).astype(np.uint64)
    if records > max(size, _MOST_RECORDS_READ):
        firsts = first_ids[first_ids.searchsorted(ids, "right") - 1]
        ids = firsts + (ids - firsts) % np.uint64(max(1, _MOST_RECORDS_READ // len(np.unique(firsts))))
    return np.unique(ids)


def _source_config(dataset: Dataset, corpus: list[str], config_file: str | None) -> DataConfig:
    """The corpus as build.json has it, unless the user says where it is now."""
    if config_file:
        return make_config(corpus, config_file, {}, [])
    report = dataset.report()
    if not (report or corpus):
        raise ConfigError(
            f"{dataset.location} has no build.json to say where its corpus is; name that after DIR"
        )
    values = {name: value for name, value in report.get("config", {}).items() if name in _READING}
    values |= {"data_files": report.get("locations", []), "revision": report.get("revision")}
    return make_config(corpus, None, {}, [], values)


def _reference(dataset: Dataset) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with tempfile.TemporaryDirectory() as folder:
        for file in dataset.manifest.tokenizer.files:
            Path(folder, file.path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file.path).write_bytes(dataset.read(file))
        return load_frozen(Path(folder, TOKENIZER_FOLDER))
