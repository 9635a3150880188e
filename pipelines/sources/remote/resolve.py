"""Ask the Hub, once, which files a dataset has.

This runs in a throw-away process, because it changes the Hub client and `datasets` for the whole process.
"""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import httpx2

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.folders.cards import CARD_FILES
from shardmill.pipelines.sources.folders.clutter import PassedOver, clutter_kind
from shardmill.pipelines.sources.folders.split_names import ALL, TRAIN, compile_globs
from shardmill.pipelines.sources.folders.splits import FolderSplits, Wanted, no_such_split
from shardmill.pipelines.sources.formats.choose import may_be_readable
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.responses import answer_of, sorting_failures
from shardmill.pipelines.storage.library_locks import optional_locks
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.answers import has_left_hub, raise_if_transient, refusal
from shardmill.schemas.io.hub import hub_endpoint
from shardmill.schemas.io.retry import Retry
from shardmill.schemas.io.urls import without_secrets

T = TypeVar("T")

_QUIET = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # It would call another host.
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "DATASETS_VERBOSITY": "error",
}
# Settings of a `datasets` builder that say nothing about how a file is parsed.
_DESCRIPTIVE = {"name", "version", "data_dir", "data_files", "description", "features"}


class HubFile(NamedTuple):
    path: str
    """In the repository."""
    url: str
    size: int
    git_hash: str
    """It outlasts commits to other files."""


@dataclass(frozen=True)
class HubFiles:
    commit: str
    config: str
    files: list[HubFile]
    beside: list[str]
    """Other files in their folders that no split of this configuration has."""
    builder: str
    """Empty where `datasets` knows none of the files."""
    builder_options: dict[str, Any]
    """What the dataset's card sets, such as a CSV's column names."""
    notes: list[str] = dataclasses.field(default_factory=list)
    licenses: list[str] = dataclasses.field(default_factory=list)


class _RetryingClient(httpx2.Client):
    """Several of the Hub client's calls neither time out nor wait on a 429."""

    def __init__(self, fetching: Fetching, failures: list[SourceError]) -> None:
        super().__init__(follow_redirects=True)
        self._fetching, self._failures = fetching, failures

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if "/datasets/" not in request.url.path:  # The client's own errands, which may fail.
            return super().send(request, **options)
        request.extensions["timeout"] = httpx2.Timeout(self._fetching.read_timeout).as_dict()

        # Only cards and lists come this way, so a body is read at once, where a drop can be retried.
        options["stream"] = False
        location = without_secrets(str(request.url))

        def attempt() -> httpx2.Response:
            with sorting_failures(location):
                response = httpx2.Client.send(self, request, **options)
            raise_if_transient(answer_of(response))
            return response

        try:
            response = Retry(location, self._fetching.retries, note).run(attempt)
            if response.status_code == 402 or response.headers.get("X-Error-Code") == "GatedRepo":
                raise SourceError(refusal(answer_of(response), location))
        except SourceError as error:
            self._failures.append(error)
            raise
        return response


@optional_locks()
def _ask(repo: str, revision: str | None, fetching: Fetching, question: Callable[[str], T]) -> T:
    """`question(commit)`, with every failure put in the user's terms."""
    import huggingface_hub as hub
    from huggingface_hub import constants, utils
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    os.environ |= _QUIET
    if constants.HF_HUB_OFFLINE:
        raise SourceError(f"{repo} is on the Hub, and HF_HUB_OFFLINE is set; unset it, or use a local copy")
    failures: list[SourceError] = []
    hub.set_client_factory(lambda: _RetryingClient(fetching, failures))
    utils.disable_progress_bars()
    hub.logging.set_verbosity_error()

    def attempt(commit: str) -> T:
        try:
            return question(commit)
        except HfHubHTTPError as error:
            # The Hub's client asks for a redirect, and later follows it in a request of its own.
            if has_left_hub(hub_endpoint(), str(error.response.url)):
                raise_if_transient(answer_of(error.response)._replace(is_from_hubs_store=True))
            raise

    try:
        info = hub.HfApi().dataset_info(repo, revision=revision)
        commit = str(info.sha)
        answer = Retry(f"the dataset {repo}", fetching.retries, note).run(lambda: attempt(commit))
    except SourceError:
        raise
    except Exception as error:
        if failures:
            raise failures[0] from None
        if isinstance(error, RepositoryNotFoundError):
            raise SourceError(
                f"the Hub has no dataset {repo}, or it is private; check the name (`shardmill presets` lists "
                f"the short ones), log in with `hf auth login`, or write ./{repo} for a local path"
            ) from None
        if isinstance(error, HfHubHTTPError):
            raise SourceError(refusal(answer_of(error.response), f"the dataset {repo}")) from None
        raise SourceError(f"`datasets` cannot open {repo}: {str(error).strip()[:1500]}") from None
    if failures:  # The libraries pass over some failures, and would leave the list short.
        raise failures[0]
    if isinstance(answer, HubFiles):
        return cast(T, dataclasses.replace(answer, licenses=_licenses(info.card_data)))
    return answer


def _licenses(card: Any) -> list[str]:
    """The Hub's identifiers, of which a card has none, one or a list."""
    given = getattr(card, "license", None)
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]


def list_files(
    repo: str,
    config: str | None,
    split: str,
    pattern: str | None,
    revision: str | None,
    fetching: Fetching,
    reading: Reading,
) -> HubFiles:
    """The files of one split, or those that match `pattern`."""

    def question(commit: str) -> HubFiles:
        import datasets

        data_files = {split: pattern} if pattern else None
        try:
            builder = datasets.load_dataset_builder(
                f"hf://datasets/{repo}", config, revision=commit, data_files=data_files
            )
        except FileNotFoundError:
            return _without_builder(repo, commit, Wanted(split, config), pattern, reading)
        except RuntimeError as error:
            if not (pattern and "script" in str(error)):  # Named files need no loading script.
                raise
            return _without_builder(repo, commit, Wanted(split, config), pattern, reading)
        except ValueError as error:
            if "config" not in str(error).lower():
                raise
            cause = str(error).partition("Example of usage")[0].strip()[:1500]
            raise SourceError(f"{repo}: {cause}\nChoose one with --dataset-config") from None
        splits = {str(name): urls for name, urls in (builder.config.data_files or {}).items()}
        if split not in splits:
            raise SourceError(f"{repo} has no split {split!r}; choose with --split from {', '.join(splits)}")
        outside = [url for url in splits[split] if f"@{commit}/" not in url]
        if outside:
            raise SourceError(
                f"{repo} keeps its data elsewhere, as in {without_secrets(outside[0])}; give that"
            )
        paths = list(dict.fromkeys(url.partition(f"@{commit}/")[2] for url in splits[split]))
        folders = {posixpath.dirname(path) for path in paths}
        entries = _list_folder(repo, commit, posixpath.commonpath(folders), recursive=len(folders) > 1)
        files = [entries[path] for path in paths]
        used = {url.partition(f"@{commit}/")[2] for urls in splits.values() for url in urls}
        beside = [
            path
            for path in entries
            if path not in used and posixpath.dirname(path) in folders and not pattern
        ]
        usual = builder.BUILDER_CONFIG_CLASS()
        options = {
            field.name: getattr(builder.config, field.name)
            for field in dataclasses.fields(usual)
            if field.name not in _DESCRIPTIVE
            and getattr(builder.config, field.name) != getattr(usual, field.name)
        }
        return HubFiles(commit, builder.config.name, files, beside, builder.info.builder_name, options)

    return _ask(repo, revision, fetching, question)


def list_all_files(
    repo: str, pattern: str | None, revision: str | None, fetching: Fetching, reading: Reading
) -> HubFiles:
    """Of every configuration and split. `pattern` may be a folder."""

    def question(commit: str) -> HubFiles:
        globs = [pattern, f"{pattern}/**"] if pattern else ["**"]
        paths = _readable(entries := _list_folder(repo, commit, None, recursive=True), globs, reading)
        return HubFiles(commit, "default", [entries[path] for path in paths], [], "", {})

    return _ask(repo, revision, fetching, question)


def _readable(entries: dict[str, HubFile], globs: list[str], reading: Reading) -> list[str]:
    return [
        path
        for path in sorted(filter(compile_globs(globs).match, entries))
        if not any(clutter_kind(name, reading) for name in path.split("/")) and may_be_readable(path, reading)
    ]


def _list_folder(repo: str, commit: str, folder: str | None, recursive: bool) -> dict[str, HubFile]:
    """By their paths in the repository."""
    import huggingface_hub as hub

    entries = hub.HfApi().list_repo_tree(
        repo, folder, recursive=recursive, revision=commit, repo_type="dataset"
    )
    url_of = functools.partial(hub.hf_hub_url, repo, repo_type="dataset", revision=commit)
    return {
        entry.path: HubFile(entry.path, url_of(entry.path), entry.size, entry.blob_id)
        for entry in entries
        if isinstance(entry, hub.RepoFile)
    }


def _without_builder(
    repo: str, commit: str, wanted: Wanted, pattern: str | None, reading: Reading
) -> HubFiles:
    """Files that only we read, such as .tgz and those that --format is for, chosen as in a folder."""
    import huggingface_hub as hub

    entries = _list_folder(repo, commit, None, recursive=True)
    paths = _readable(entries, [pattern or "**"], reading)
    if not paths:
        raise SourceError(
            f"{repo} has no data files that `datasets` knows"
            + (f" at {pattern}; for a folder, write {pattern}/*" if pattern else "")
            + ". If their names don't say their format, pass --format"
        )
    passed_over, splits = PassedOver(), FolderSplits(repo, wanted, reading)
    if not pattern:
        for name in filter(entries.__contains__, CARD_FILES):
            card = hub.hf_hub_download(repo, name, repo_type="dataset", revision=commit)
            splits.add_card("", name, Path(card).read_bytes())
        paths = sorted(splits.choose(paths, (), passed_over))
        if wanted.config and not splits.has_config:
            raise SourceError(f"{repo} has no configurations; leave out --dataset-config")
        if wanted.split not in (TRAIN, ALL) and not splits.of_split:
            raise SourceError(no_such_split(repo, wanted.split, [TRAIN]))
    files = [entries[path] for path in paths]
    return HubFiles(
        commit, wanted.config or "default", files, [], "", {}, [*passed_over.notes(), *splits.notes]
    )


def read_text(repo: str, path: str, revision: str | None, fetching: Fetching) -> str:
    """A small file of the dataset."""

    def question(commit: str) -> str:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repo, path, repo_type="dataset", revision=commit)).read_text("utf-8-sig")

    return _ask(repo, revision, fetching, question)
