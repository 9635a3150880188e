"""`verify --source`: tokenize a sample of the original documents with the reference, and compare."""

import collections
import itertools
import operator
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.dropped import listed_among
from shardmill.pipelines.audit.verify import Problem, SampledSegment
from shardmill.pipelines.curation.steps import Labelled, Steps, StepStats
from shardmill.pipelines.kinds import KINDS
from shardmill.pipelines.kinds.base import Kind, SavedTokenizer
from shardmill.pipelines.launch.steps import steps_for
from shardmill.pipelines.sources.base import Listing, Piece, describe_skip
from shardmill.pipelines.sources.registry import build_text_source, listing_of
from shardmill.pipelines.tokenizer import adds_bos, load_frozen
from shardmill.schemas.columns import TRAINED
from shardmill.schemas.config import DataConfig, ReadSettings
from shardmill.schemas.errors import ConfigError, SourceError
from shardmill.schemas.hashing import derive_key
from shardmill.schemas.manifest import OTHER_PARTITIONS, TOKENIZER_FOLDER
from shardmill.schemas.permute import permute
from shardmill.schemas.records import SURROGATE, Document, Fields, Record, Skip

# A record is found by reading its file up to it, so all those drawn lie within about this many.
_MOST_RECORDS_READ = 1_000_000
_MOST_DRAWN = 100_000
_READING = {"data_source", "dataset_name", *ReadSettings.model_fields}


class Sample:
    """Some records of the corpus, read anew."""

    def __init__(self, dataset: Dataset, config: DataConfig, size: int, seed: int) -> None:
        """`config` names the corpus."""
        self._dataset, self.doc_ids = dataset, _draw(dataset, size, seed)
        self._config = _with_recipe(config, dataset)
        try:
            self._source = build_text_source(self._config)
        except SourceError as error:
            raise SourceError(f"{error}\nIf the corpus has moved, name it after --source") from None
        self.compared = 0

    def compare(self, segments: list[SampledSegment]) -> Iterator[Problem]:
        manifest, sources = self._dataset.manifest, self._dataset.sources
        if self._source.source_fingerprint() != manifest.source.fingerprint:
            message = (
                "the corpus has other files, sizes or reading settings than the one that was built. Name all "
                "of it, and without build.json give --config with the build's text_column and the like"
            )
            yield Problem("source", message)
            return
        stored: dict[int, list[int]] = collections.defaultdict(list)
        partitions = {each.doc_id: each.partition for each in segments}
        for doc_id, offset, ids, _ in sorted(segments):
            stored[doc_id] += ids if offset == len(stored[doc_id]) else [-1]
        reference = _Reference(self._dataset)
        with tempfile.TemporaryDirectory() as folder:
            listing = listing_of(self._source, self._config)
            steps = self._steps(listing, folder, reference.kind)
            texts, refusals = self._read(set(map(sources.locate, stored)), listing, steps)
        listed = listed_among(self._dataset, self.doc_ids)
        for file, (_, cause) in refusals.items():
            advice = "The build did not pass over this record, so it may have stored it wrongly"
            yield Problem(file, f"{cause}. {advice}; build again with --overwrite")
        for doc_id in self.doc_ids.tolist():
            file, record = sources.locate(doc_id)
            if file in refusals and record >= refusals[file][0]:
                continue  # From there on, the build may have numbered the records differently.
            if (file, record) not in texts:
                yield Problem(file, f"{file}, record {record} is not in the corpus")
                continue
            text, labels = texts[file, record]
            name = reference.partition(steps, text, labels)
            if doc_id in stored and name != partitions[doc_id]:
                belongs = f"in the partition {name}" if name else "in no partition"
                yield Problem(
                    file, f"{file}, record {record} belongs {belongs}, but is in {partitions[doc_id]}"
                )
            elif name is None or not f"{name}/".startswith(f"{manifest.partition}/".lstrip("/")):
                continue
            elif doc_id in listed:
                self.compared += 1
                if doc_id in stored or not reference.ids(text):
                    how = "is stored" if doc_id in stored else "gives no document"
                    yield Problem(file, f"{file}, record {record} {how}, but is listed as {listed[doc_id]}")
            elif doc_id in stored or "validation_copy" not in manifest.counts.skipped:
                self.compared += 1
                expected, actual = reference.ids(text), stored.get(doc_id, [])
                if expected != actual:
                    at = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, expected, actual)))
                    is_mask = [each % TRAINED for each in expected] == [each % TRAINED for each in actual]
                    subject = "their masks" if is_mask else "they"
                    yield Problem(
                        file,
                        f"{file}, record {record} gives {len(expected):,} tokens, and document {doc_id} has "
                        f"{len(actual):,}; {subject} differ from token {at:,} on",
                    )

    def _steps(self, listing: Listing, folder: str, kind: Kind) -> Steps:
        steps, recipe = steps_for(self._config, kind, listing.text_columns, folder)
        built_with = {each.fingerprint for each in self._dataset.manifest.recipe}
        if any(each.fingerprint and each.fingerprint not in built_with for each in recipe):
            warnings.warn(
                "a transform's code is not what it was during the build; the sample is checked with the new",
                stacklevel=1,
            )
        return steps

    def _read(
        self, stored: set[tuple[str, int]], listing: Listing, steps: Steps
    ) -> tuple[dict[tuple[str, int], Labelled], dict[str, tuple[int, str]]]:
        """The drawn records, and of each file the first that is refused now and was not then, and why."""
        skipped = self._dataset.manifest.counts.skipped
        wanted = collections.defaultdict(set)
        for file, record in map(self._dataset.sources.locate, self.doc_ids.tolist()):
            wanted[file].add(record)
        pieces, stats = itertools.chain.from_iterable(listing.tasks), StepStats()
        is_slow = steps.transforms or steps.expression_columns or len(steps.steps) > 1
        texts: dict[tuple[str, int], Labelled] = {}
        refusals: dict[str, tuple[int, str]] = {}
        # The files are known to be the same. Their names may have more folders in front than they had.
        by_file = itertools.groupby(pieces, lambda piece: piece.name)
        for file, (_, of_file) in zip(self._dataset.sources.files, by_file, strict=False):
            numbers = wanted.pop(file, set())
            records = itertools.islice(_records(of_file, steps), max(numbers, default=0))
            for number, (piece, index, read) in enumerate(records, 1):
                if is_slow and number not in numbers:
                    continue
                text, labels = steps.document_of(read.fields, stats, steps.from_path(piece, read.member))
                if (
                    isinstance(text, Skip)
                    and text.is_error
                    and (text.status.reason not in skipped or (file, number) in stored)
                ):
                    refusals[file] = number, describe_skip(text, piece, index, read)
                    break
                if number in numbers:
                    texts[file, number] = text, labels
            if not wanted:
                break
        return texts, refusals


def _with_recipe(config: DataConfig, dataset: Dataset) -> DataConfig:
    """With the steps that the manifest gives. It only names the transforms, so `config` has to have them."""
    values = collections.defaultdict(list)
    for each in dataset.manifest.recipe:
        values[each.step].append(each.value)
    if len(config.transform) != len(values["transform"]):
        raise ConfigError(
            f"the build's transforms were {', '.join(values['transform']) or 'none'}; give --config with "
            "the corpus, and with `transform:` naming each as FILE.py:NAME"
        )
    steps: dict[str, object] = {"where": [], "template": None, "fraction": None}
    for name in values.keys() - {"transform", "decontaminate", "dedup_against"}:
        steps[name] = values[name] if isinstance(getattr(config, name), list) else values[name][0]
    steps["pretokenized"] = dataset.manifest.settings.pretokenized
    return DataConfig.model_validate(dict(config) | steps)


def _records(pieces: Iterable[Piece], steps: Steps) -> Iterator[tuple[Piece, int, Record]]:
    for piece in pieces:
        columns = steps.columns_beside(steps.from_path(piece))
        for index, record in enumerate(piece.records(lambda size: None, columns)):
            yield piece, index, record


def _draw(dataset: Dataset, size: int, seed: int) -> NDArray[np.uint64]:
    records, first_ids = dataset.manifest.counts.records, dataset.sources.first_doc_ids
    counts = dataset.manifest.counts
    if others := counts.skipped.get(OTHER_PARTITIONS):  # So that about `size` of them are in this one.
        size = max(size, min(size * (counts.documents + others) // counts.documents, _MOST_DRAWN))
    ids = permute(np.arange(min(size, records)), records, derive_key("sample", seed)).astype(np.uint64)
    if records > max(size, _MOST_RECORDS_READ):
        firsts = first_ids[first_ids.searchsorted(ids, "right") - 1]
        ids = firsts + (ids - firsts) % np.uint64(max(1, _MOST_RECORDS_READ // len(np.unique(firsts))))
    return np.unique(ids)


def corpus_settings(dataset: Dataset) -> dict[str, Any]:
    """The fields of `DataConfig` that name its corpus, as build.json has them. Empty without that file."""
    if not (info := dataset.build_info()):
        return {}
    values = {name: value for name, value in info.get("config", {}).items() if name in _READING}
    values["transform"] = list(filter(None, info.get("config", {}).get("transform", [])))
    return values | {"data_files": info.get("locations", []), "revision": info.get("revision")}


class _Reference:
    """The tokens that a document should have, by transformers."""

    def __init__(self, dataset: Dataset) -> None:
        settings, identity = dataset.manifest.settings, dataset.manifest.tokenizer
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        with tempfile.TemporaryDirectory() as folder:
            for file in identity.files:
                path = Path(folder, file.path.removeprefix(dataset.manifest.at_top("")))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(dataset.read(file))
            auto = load_frozen(Path(folder, TOKENIZER_FOLDER))
        saved = SavedTokenizer(
            identity, auto.special_tokens_map, adds_bos(auto), lambda file: dataset.read(file).to_pybytes()
        )
        self.kind = KINDS[settings.kind](settings, saved)
        self._ids_of = self.kind.reference(auto, saved)

    def partition(self, steps: Steps, document: str | Skip, labels: Fields) -> str | None:
        """Empty if there are no partitions, or it is no document. None if it is a bad record."""
        if not steps.partition_by or isinstance(document, Skip) or not document:
            return ""
        tokens = len(self._ids_of(_repaired(document))) if steps.partition_by.needs_tokens else 0
        name = steps.partition_by.name_of(labels, tokens - steps.partition_by.markers)
        return None if isinstance(name, Skip) else name

    def ids(self, document: str | Skip) -> list[int]:
        """As they are stored, with the bits of their flags. None for a record that is not stored."""
        if isinstance(document, Skip) or not document:
            return []
        ids = self._ids_of(_repaired(document))
        return ids[: self.kind.settings.max_seq_len] if self.kind.truncates else ids


def _repaired(document: Document) -> Document:
    return SURROGATE.sub("\ufffd", document) if isinstance(document, str) else document
