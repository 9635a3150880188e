"""Read the benchmarks of --decontaminate: every string of every record, of every split."""

import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence

from shardmill.pipelines.curation.benchmarks import (
    FEWEST_WORDS,
    Benchmarks,
    BenchmarkString,
    stretches_to_find,
)
from shardmill.pipelines.curation.words import in_groups, split_words
from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.base import describe_skip
from shardmill.pipelines.sources.files import FileSource, measure
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.listing.search import open_tree
from shardmill.pipelines.sources.names import names_hub_dataset
from shardmill.pipelines.sources.paths import LocalLineTextSource
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.selection.wanted import ALL
from shardmill.schemas.errors import ConfigError, SourceError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.io.hub import parse_hub_url
from shardmill.schemas.io.urls import is_url, without_secrets
from shardmill.schemas.manifest import RecipeStep
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.records import SURROGATE, WHOLE_RECORD, Skip

MAX_BENCHMARK_BYTES = 200_000_000
"""Of all their files, and of the text in those. Every worker maps an index of them."""


def read_benchmarks(
    locations: Sequence[str], fetching: Fetching, folder: str
) -> tuple[Benchmarks, list[RecipeStep]]:
    """The index is stored in `folder`, for the workers."""
    sources = [_open(given, fetching) for given in dict.fromkeys(locations)]
    _require_small(sum(piece.size for _, source in sources for piece in measure(source.files)))
    strings: list[BenchmarkString] = []
    recipe, characters = [], 0
    for label, source in sources:
        own: dict[str, BenchmarkString] = {}
        for string in _strings(source, label):
            _require_small(characters := characters + len(string.text))
            own.setdefault(string.text, string)
        texts = list(own)
        if not any(len(stretches_to_find(split_words(texts[group]))[0]) for group in in_groups(texts)):
            raise ConfigError(
                f"--decontaminate {label} has no string of {FEWEST_WORDS} words or more, so no document "
                "could overlap it; check its files, or leave it out"
            )
        note(f"Benchmark {label}: {plural(len(source.files), 'file')}, {plural(len(texts), 'string')}")
        for line in source.left_out.lines() if source.left_out else ():
            note(f"Benchmark {label}: {line}")
        recipe.append(RecipeStep(step="decontaminate", value=label, fingerprint=fingerprint_of(texts)))
        strings += own.values()
    return Benchmarks.store(strings, folder), recipe


def _open(given: str, fetching: Fetching) -> tuple[str, FileSource]:
    """With its name in the dataset, which holds no folder or secret.

    A folder is given as a glob, so that its card leaves out no configuration.
    """
    try:
        if not names_hub_dataset(given):
            path = without_secrets(given) if "://" in given else os.path.abspath(os.path.expanduser(given))
            is_folder = not is_url(given) and open_tree(given, fetching)[1].is_folder(path.rstrip("/"))
            source: FileSource = LocalLineTextSource(
                f"{given}/**" if is_folder else given, split=ALL, text_unit="line", fetching=fetching
            )
            return posixpath.basename(path.rstrip("/")), source
        from shardmill.pipelines.sources.hub.source import HFStreamTextSource

        repo, revision, inside = parse_hub_url(given)
        name = f"{repo}/{inside or '**'}"
        return repo, HFStreamTextSource(
            name, None, ALL, revision=revision or None, text_unit="line", fetching=fetching
        )
    except SourceError as error:
        problem, _, advice = str(error).partition("\n")  # Its flags would apply to the corpus.
        if advice:
            problem += "\nName the files to read, as in 'evals/*.jsonl', and give each a suffix such as .txt"
        raise SourceError(f"--decontaminate: {problem}") from None


def _require_small(size: int) -> None:
    if size > MAX_BENCHMARK_BYTES:
        raise ConfigError(
            f"the benchmarks hold at least {format_size(size)}, and the limit is "
            f"{format_size(MAX_BENCHMARK_BYTES)}. Name only their test files, as in 'evals/*/test*' or "
            "hf://OWNER/NAME/FOLDER"
        )


def _strings(source: FileSource, label: str) -> Iterator[BenchmarkString]:
    """A record that cannot be read stops the build even under --on-error skip, since it might leak."""
    for piece in measure(source.files):
        is_named = label in piece.name.split("/") or any(map(label.__contains__, "*?["))
        file = piece.name if is_named else f"{label}/{piece.name}"
        for number, record in _numbered(_records(piece)):
            yield from (BenchmarkString(file, number, text) for text in _texts_in(record))


def _records(piece: FilePiece) -> Iterator[object]:
    for index, record in enumerate(piece.records(lambda size: None, [WHOLE_RECORD])):
        whole = record.fields if isinstance(record.fields, Skip) else record.fields[WHOLE_RECORD]
        if isinstance(whole, Skip) and whole.is_error:
            raise SourceError(f"--decontaminate: {describe_skip(whole, piece, index, record)}")
        yield whole


def _numbered(records: Iterator[object]) -> Iterator[tuple[int, object]]:
    """In a file of one object, such as `{"data": [...]}`, the items of its arrays count as the records."""
    start = list(itertools.islice(records, 2))
    if len(start) != 1 or not isinstance(start[0], dict):
        yield from enumerate(itertools.chain(start, records), 1)
        return
    for key, value in start[0].items():
        is_wrapped = isinstance(value, list) and all(isinstance(item, dict) for item in value)
        yield from enumerate(value if is_wrapped else [(key, value)], 1)


def _texts_in(record: object) -> Iterator[str]:
    """Keys too: a table without a header has its first row for keys."""
    pending = [record]
    for value in pending:
        if isinstance(value, bytes):
            value = value.decode("utf-8", "ignore")
        if isinstance(value, str) and len(value) >= FEWEST_WORDS:
            yield value if value.isascii() else SURROGATE.sub("\ufffd", value)
        elif isinstance(value, dict):
            pending += itertools.chain.from_iterable(value.items())
        elif isinstance(value, list | tuple):
            pending += value
