"""What comes before the job: check the locations, list the corpus, and begin build.json."""

import datetime
import functools
import platform
import uuid
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.filters import compile_all
from shardmill.pipelines.curation.partition_names import PartitionNames
from shardmill.pipelines.curation.steps import Steps
from shardmill.pipelines.curation.transforms import as_flag
from shardmill.pipelines.kinds import KINDS
from shardmill.pipelines.kinds.base import SavedTokenizer
from shardmill.pipelines.kinds.chat.encoding.format import with_template
from shardmill.pipelines.launch.already_built import inputs_fingerprint
from shardmill.pipelines.launch.benchmark_files import read_benchmarks
from shardmill.pipelines.launch.command import build_command
from shardmill.pipelines.launch.earlier import OpenEarlier, open_earlier
from shardmill.pipelines.launch.locations import cache_location, output_location
from shardmill.pipelines.launch.pretokenized import inherit, settled, with_source_tokenizer
from shardmill.pipelines.launch.steps import steps_for
from shardmill.pipelines.output.card import Origin
from shardmill.pipelines.output.folder import OutputFolder
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.parts.cache import TokenCache
from shardmill.pipelines.runtime.events import Note, emit
from shardmill.pipelines.sources.archives.piece import Archive
from shardmill.pipelines.sources.base import Listing, TextSource
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.registry import build_text_source, listing_of, source_kind
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.tokenizer import FrozenTokenizer, TokenizerRequest, read_frozen_file
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.io.urls import absolute, is_object_url
from shardmill.schemas.manifest import RecipeStep
from shardmill.schemas.quantities import first_few, format_size
from shardmill.schemas.records import CORPUS_COLUMN
from shardmill.schemas.settings import MAX_SHARD_BYTES, Settings

CANNOT_SEE = "is on this machine, which Dataflow's workers cannot see"
_LIBRARIES = ("shardmill", "apache-beam", "pyarrow", "transformers", "tokenizers", "gigatoken")
# These hold credentials, or may.
_UNREPORTED = {"data_files", "source_options", "beam_options", "hub_token_secret", "decontaminate"}


class OpenOutput(NamedTuple):
    folder: OutputFolder
    cache: TokenCache
    started: datetime.datetime
    earlier: list[OpenEarlier]
    """The datasets of --dedup-against."""

    def require_object_store(self) -> None:
        earlier = (("--dedup-against", each.top) for each in self.earlier)
        for flag, location in (
            ("--out", self.folder.location),
            ("--cache-dir", self.cache.location),
            *earlier,
        ):
            if not is_object_url(location):
                raise ConfigError(f"{flag} {location} {CANNOT_SEE}; give a gs:// folder")


def open_output(config: DataConfig) -> OpenOutput:
    """It writes nothing."""
    # It raises for a bad one, before anything slow is done.
    compile_all(config.where, config.template, config.partition_by)
    location = output_location(config)
    folder = OutputFolder(Workspace(location, uuid.uuid4().hex), config.overwrite)
    cache = TokenCache(cache_location(config, location), location)
    return OpenOutput(folder, cache, datetime.datetime.now(datetime.UTC), open_earlier(config, location))


@dataclass(frozen=True)
class OpenCorpus:
    kind: str
    fingerprint: str
    listing: Listing
    source: TextSource | None = None
    """None for a PCollection, of which nothing is known until the job has read it."""

    @property
    def may_hold_secrets(self) -> bool:
        """Whether its tasks may."""
        return type(self.source).__module__.partition(".")[0] != "shardmill" or bool(self._signed_location())

    def origin(self, config: DataConfig, recipe: list[RecipeStep], is_tokens: bool) -> Origin:
        if self.source is None:
            return Origin()
        hub = self.source.on_hub if isinstance(self.source, FileSource) else None
        name, revision, licenses = hub or (None, None, ())
        return Origin(name, revision, licenses, build_command(config, self.kind, revision, recipe, is_tokens))

    def require_no_signed_url(self) -> None:
        if location := self._signed_location():
            raise ConfigError(
                f"the URL of {location} has a password or a query, which may be a secret and would be stored "
                "with the job; copy the corpus to gs:// or s3://"
            )

    def _signed_location(self) -> str | None:
        files = (piece.file for piece in (self.source.files if isinstance(self.source, FileSource) else ()))
        signed = (
            file for file in files if isinstance(file, RemoteFile) and file.address.url != file.location
        )
        return next((file.location for file in signed), None)


def open_corpus(config: DataConfig, source: TextSource | None = None) -> OpenCorpus:
    source = build_text_source(config) if source is None else source
    listing = listing_of(source, config)
    for note in [*listing.notes, *(listing.left_out.lines() if listing.left_out else ())]:
        emit(Note(note))
    return OpenCorpus(source_kind(config), source.source_fingerprint(), listing, source)


def tokenizer_request(config: DataConfig, corpus: OpenCorpus | None = None) -> TokenizerRequest:
    if config.eos_token and not config.eos:
        raise ConfigError("--eos-token names the token that --no-eos leaves out; give one of them")
    kind = KINDS[config.kind]
    request = TokenizerRequest(
        config.tokenizer,
        config.engine,
        config.special_tokens == "parse" or kind.has_own_markers,
        config.eos_token,
        ends_documents=config.eos and not kind.has_own_markers,
        encodes_text=kind.encodes_text,
        has_foreign_workers=config.runner != "DirectRunner" or config.worker_python is not None,
    )
    return with_source_tokenizer(request, config, corpus.source) if corpus else request


def make_context(
    config: DataConfig,
    output: OpenOutput,
    corpus: OpenCorpus,
    tokenizer: FrozenTokenizer,
    folder: str | None = None,
) -> BuildContext:
    """`folder` has the frozen tokenizer, and gets what the steps need. By default the workspace does."""
    draft, scratch = folder or output.folder.workspace.draft, folder or output.folder.workspace.scratch
    given, config = config, settled(config, corpus.source, tokenizer.identity)
    if config.chat_template:
        tokenizer = with_template(tokenizer, config.chat_template, draft)
    settings = KINDS[config.kind].decide_markers(config.settings(), tokenizer)
    read = functools.partial(read_frozen_file, dataset=draft)
    saved = SavedTokenizer(tokenizer.identity, tokenizer.named_tokens, tokenizer.adds_bos, read)
    kind = KINDS[settings.kind](settings, saved)
    inherit(kind, tokenizer, corpus.source)
    for each in output.earlier:
        each.require_comparable(settings, tokenizer.identity)
    steps, recipe = steps_for(config, kind, corpus.listing.text_columns, scratch)
    if config.decontaminate:
        benchmarks, their_recipe = read_benchmarks(config.decontaminate, Fetching.of(config), scratch)
        steps, recipe = replace(steps, benchmarks=benchmarks), recipe + their_recipe
    recipe += [each.recipe_step for each in output.earlier]
    _require_distinct_corpora(steps, corpus)
    _check_partitions(steps, settings, corpus)
    # A PCollection's elements pass the transforms in every run, and their tokens are found by the results.
    runs_users_code = corpus.listing.runs_users_code or bool(config.transform and corpus.source is not None)
    context = BuildContext(
        settings=settings,
        kind=kind,
        steps=steps,
        tokenizer=tokenizer,
        source_kind=corpus.kind,
        source_fingerprint=corpus.fingerprint,
        output=output.folder,
        cache=output.cache,
        started=output.started,
        origin=corpus.origin(given, recipe, settings.pretokenized),
        remove_cache=config.remove_cache,
        recipe=recipe,
        corpus_bytes=corpus.listing.size,
        most_tasks=corpus.listing.most_tasks,
        may_drop_long="too_long" in config.model_fields_set,
        has_single_use_tokens=runs_users_code and not config.reuse_transformed,
        dedup_against=[each.for_workers(f"{scratch}/earlier-{at}") for at, each in enumerate(output.earlier)],
        special_tokens_chosen="special_tokens" in config.model_fields_set,
    )
    size, row_bytes = config.shard_size, config.max_seq_len * context.dtype.itemsize
    if size and not row_bytes <= size <= MAX_SHARD_BYTES:
        raise ConfigError(
            f"--shard-size is {format_size(size)}, but a shard holds from one row ({format_size(row_bytes)}) "
            f"to 2 GiB; write a size such as 128MB"
        )
    return context


def _require_distinct_corpora(steps: Steps, corpus: OpenCorpus) -> None:
    """Some may share a name, as ./jan/web and ./feb/web do beside ./code."""
    paths, source = [path for path, _ in corpus.listing.corpora], corpus.source
    if len(paths) > 1 and CORPUS_COLUMN in steps.expression_columns and isinstance(source, FileSource):
        name, *others = {piece.argument.corpus for piece in source.files}
        if not others:
            raise ConfigError(
                f"{CORPUS_COLUMN} is the last name of a DATASET, so it is {name!r} for each of "
                f"{first_few(paths)}. Name the folders above them, and choose their files with --include; or "
                f"if one name is meant, write it in place of {CORPUS_COLUMN}"
            )


def _check_partitions(steps: Steps, settings: Settings, corpus: OpenCorpus) -> None:
    """Where the paths alone name them, the tasks would meet too many only after thousands of files."""
    if (
        not steps.partition_by
        or not isinstance(corpus.source, FileSource)
        or settings.max_samples
        or settings.max_tokens
    ):
        return
    met = PartitionNames()
    for piece in corpus.source.files:
        from_path = steps.from_path(piece)
        if steps.partition_by.is_decided_by(from_path) and not isinstance(piece, Archive):
            steps.partition_by.name_of(from_path, 0, met)


def begin_build_info(
    context: BuildContext,
    config: DataConfig,
    corpus: OpenCorpus,
    worker_versions: dict[str, str] | None,
) -> None:
    """Write the draft's build.json, which Commit completes."""
    engine, workspace = context.tokenizer.engine, context.workspace
    info = {
        "build_id": workspace.build_id,
        "inputs_fingerprint": inputs_fingerprint(context, corpus.listing.stamp),
        "locations": [absolute(path) for path in config.data_files],
        "revision": corpus.source.revision if isinstance(corpus.source, FileSource) else None,
        "cache": context.cache.location,
        "notes": corpus.listing.notes,
        "corpora": corpus.listing.corpora,
        "left_out": asdict(corpus.listing.left_out)["by_reason"] if corpus.listing.left_out else {},
        "config": config.model_dump(exclude=_UNREPORTED)
        | {"transform": list(map(as_flag, config.transform))},
        "engine": {"name": engine.name, "reason": engine.reason},
        "workers": context.workers,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "worker_versions": worker_versions,
        "started": context.started.isoformat(timespec="milliseconds"),
    }
    workspace.write_build_info(info)
