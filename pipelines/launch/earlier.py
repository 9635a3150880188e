"""Open the datasets of --dedup-against, and refuse those that lack what is needed."""

import os
import posixpath
from typing import NamedTuple

from shardmill.pipelines.curation.partition_names import partition_id
from shardmill.pipelines.parts.dedup_index import INDEX_VERSION, EarlierDataset
from shardmill.pipelines.storage.base import storage_for
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError, DatasetError
from shardmill.schemas.files import moved
from shardmill.schemas.io.flaws import size_flaw
from shardmill.schemas.io.urls import climb, is_object_url, object_url, without_secrets
from shardmill.schemas.manifest import DEDUP_FOLDER, MANIFEST_FILE, Manifest, RecipeStep, TokenizerIdentity
from shardmill.schemas.settings import Settings


class OpenEarlier(NamedTuple):
    top: str
    """The location of the whole dataset."""
    whole: Manifest
    partition: str
    """The folder of it that was named, or nothing."""

    @property
    def recipe_step(self) -> RecipeStep:
        name = posixpath.join(posixpath.basename(self.top), self.partition).rstrip("/")
        return RecipeStep(step="dedup_against", value=name, fingerprint=self.whole.fingerprint)

    def require_comparable(self, settings: Settings, tokenizer: TokenizerIdentity) -> None:
        theirs, ours = str(self.whole.settings.kind), str(settings.kind)
        if (
            theirs == ours
            and settings.pretokenized
            and self.whole.tokenizer.fingerprint != tokenizer.fingerprint
        ):
            theirs, ours = f"tokens of {self.whole.tokenizer.name}", f"those of {tokenizer.name}"
        if theirs == ours:
            return
        remedy = "Leave it out"
        if settings.pretokenized and not self.whole.settings.pretokenized:
            remedy = f"Name a repacked copy: shardmill build {self.top} --dedup exact --out COPY"
        elif self.whole.settings.pretokenized and not settings.pretokenized:
            remedy = "If it was repacked, name the dataset that it was made from"
        raise ConfigError(
            f"--dedup-against {self.top} was built from {theirs}, and this corpus is {ours}, so their "
            f"documents cannot be compared. {remedy}"
        )

    def for_workers(self, location: str) -> EarlierDataset:
        """Its list of files is stored at `location`."""
        whole, index, start = self.whole, self.whole.dedup_index, f"{self.partition}/"
        assert index
        files = [moved(file, f"{self.top}/{file.path}") for file in index.files]
        partitions = [partition_id(name) for name in whole.partitions if f"{name}/".startswith(start)]
        listed = EarlierDataset.stage(location, files, partitions)
        name, records = self.recipe_step.value, whole.counts.records
        return EarlierDataset(name, whole.fingerprint, records, index.records_per_file, listed)


def open_earlier(config: DataConfig, output: str) -> list[OpenEarlier]:
    if config.dedup_against and config.dedup == "none":
        raise ConfigError("--dedup-against needs --dedup exact or --dedup near, to say what a copy is")
    found = [_open(given) for given in dict.fromkeys(config.dedup_against)]
    for each in found:
        if each.top == (output if is_object_url(output) else os.path.realpath(output)):
            raise ConfigError(
                f"{output} is both --dedup-against and --out, so its documents would be dropped and then "
                "replaced; give the new dataset another --out"
            )
        _require_index(each, config)
    return found


def _open(given: str) -> OpenEarlier:
    if "://" in given and not is_object_url(given):
        raise ConfigError(
            f"--dedup-against takes a path, s3:// or gs://. Download {without_secrets(given)} first; only "
            f"its {MANIFEST_FILE} and {DEDUP_FOLDER}/ are needed"
        )
    location = object_url(given) if is_object_url(given) else os.path.realpath(os.path.expanduser(given))

    def locate(path: str) -> str:
        return (
            posixpath.join(*climb(location, path))
            if is_object_url(location)
            else os.path.normpath(f"{location}/{path}")
        )

    def read(path: str) -> bytes:
        try:
            return storage_for(location).read(locate(path))
        except (FileNotFoundError, NotADirectoryError):
            raise DatasetError(
                f"{locate(path)} does not exist; --dedup-against takes a dataset that shardmill built, and "
                "not its corpus"
            ) from None

    named = Manifest.open(read, location)
    path = named.at_top(MANIFEST_FILE)
    whole = Manifest.parse(read(path), locate(path)) if named.partition else named
    return OpenEarlier(posixpath.dirname(locate(path)), whole, named.partition)


def _require_index(earlier: OpenEarlier, config: DataConfig) -> None:
    (top, whole, _), index = earlier, earlier.whole.dedup_index
    remedy = f"Run its build again with --dedup {config.dedup}, and another --out"
    if whole.settings.pretokenized:
        remedy = (
            "It was built from token ids: for a corpus of text, name the dataset that it was made from, and "
            "for one of ids, run its build again with --dedup exact and another --out"
        )
    if whole.settings.dedup == "none":
        raise ConfigError(f"--dedup-against {top} was built without --dedup, so it has no index. {remedy}")
    if not index or index.version != INDEX_VERSION:
        raise ConfigError(
            f"--dedup-against {top} is of another release, and lacks this one's index. {remedy}"
        )
    if config.dedup == "near" and whole.settings.dedup == "exact":
        raise ConfigError(
            f"--dedup-against {top} was built with --dedup exact, so its index cannot show near copies. "
            f"{remedy}; or use --dedup exact here"
        )
    present = storage_for(top).sizes(f"{top}/{DEDUP_FOLDER}")
    for file in index.files:
        size = present.get(file.path.removeprefix(f"{DEDUP_FOLDER}/"))
        if flaw := "is missing" if size is None else size_flaw(file, size):
            raise DatasetError(f"{top}/{file.path} {flaw}; copy it again")
