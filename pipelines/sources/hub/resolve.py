"""Ask the Hub, once, which files a dataset has.

This runs in a throw-away process, because it changes the Hub client and `datasets` for the whole process.
"""

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx2

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.responses import answer_of, sorting_failures
from shardmill.pipelines.sources.selection.cards import CARD_FILES, Config, configs_in, named_config
from shardmill.pipelines.sources.selection.rule import Selection, UnknownFormatError, select_files
from shardmill.pipelines.sources.selection.wanted import Wanted, compile_globs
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
# Listing takes a request for each thousand files. Of a larger repository, other folders count as one file.
_MOST_FILES_LISTED = 5000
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
    licenses: list[str]
    config: Config | None
    files: list[HubFile]
    """Those to read."""
    selection: Selection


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
def _ask(repo: str, revision: str | None, fetching: Fetching, question: Callable[[Any], T]) -> T:
    """`question` is given the dataset's `DatasetInfo`. Every failure is put in the user's terms."""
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

    def attempt(info: Any) -> T:
        try:
            return question(info)
        except HfHubHTTPError as error:
            # The Hub's client asks for a redirect, and later follows it in a request of its own.
            if has_left_hub(hub_endpoint(), str(error.response.url)):
                raise_if_transient(answer_of(error.response)._replace(is_from_hubs_store=True))
            raise

    try:
        info = hub.HfApi().dataset_info(repo, revision=revision)
        answer = Retry(f"the dataset {repo}", fetching.retries, note).run(lambda: attempt(info))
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
        raise SourceError(f"cannot open the dataset {repo}: {str(error).strip()[:1500]}") from None
    if failures:  # The libraries pass over some failures, and would leave the list short.
        raise failures[0]
    return answer


def _licenses(card: Any) -> list[str]:
    """The Hub's identifiers, of which a card has none, one or a list."""
    given = getattr(card, "license", None)
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]


def list_files(
    repo: str, revision: str | None, wanted: Wanted, reading: Reading, fetching: Fetching
) -> HubFiles:
    def question(info: Any) -> HubFiles:
        read = functools.cache(functools.partial(_download, repo, info.sha))
        entries = _list_folder(repo, info.sha, None, recursive=False)
        excluded = {name for each in wanted.exclude for name in wanted.matching(each, CARD_FILES)}
        cards = (name for name in CARD_FILES if name in entries.keys() - excluded)
        configs = next(filter(None, (configs_in(name, read(name), repo) for name in cards)), [])
        if not (wanted.own_patterns or configs) and f"{posixpath.basename(repo)}.py" in entries:
            raise SourceError(
                f"{repo} is defined by a loading script, which may fetch its data from elsewhere. If the "
                "data is in the repository, choose its files, as in: --include 'data/**'"
            )
        config = named_config(configs, wanted.config)
        folder = _folder_to_list(wanted, config) if len(info.siblings or ()) > _MOST_FILES_LISTED else ""
        if inner := [
            path for path in entries if path.endswith("/") and (not folder or f"{folder}/".startswith(path))
        ]:
            entries = {path: each for path, each in entries.items() if path not in inner}
            entries |= _list_folder(repo, info.sha, folder or None, recursive=True)
        matches = compile_globs(*([wanted.glob, f"{wanted.glob}/**"] if wanted.glob else ["**"])).match
        sizes = {path: entries[path].size for path in sorted(entries) if matches(path)}
        try:
            selection = select_files(sizes, read, wanted, reading, repo, entries.keys() - sizes.keys())
        except UnknownFormatError as error:
            raise SourceError(f"{error}\nTo read them, name their format with --format") from None
        # `datasets` takes a card's globs in turn.
        listed = selection.configs[0].listed(selection.files) if selection.configs else {}
        files = [entries[path] for path in listed | selection.files]
        config = config or next(iter(selection.configs), None)
        return HubFiles(info.sha, _licenses(info.card_data), config, files, selection)

    return _ask(repo, revision, fetching, question)


def _folder_to_list(wanted: Wanted, config: Config | None) -> str:
    """The one that holds all that can be chosen."""
    globs = [wanted.glob]
    if config and (wanted.config or not wanted.include) and not wanted.glob:
        globs = [glob for _, glob in config.globs]
    starts = (re.split(r"[*?[]", posixpath.normpath(glob).lstrip("/"))[0] for glob in globs)
    return posixpath.commonpath(list(map(posixpath.dirname, starts)))


def _list_folder(repo: str, commit: str, folder: str | None, recursive: bool) -> dict[str, HubFile]:
    """By their paths in the repository. A folder that is not entered has a slash at its end."""
    import huggingface_hub as hub

    url_of, found = functools.partial(hub.hf_hub_url, repo, repo_type="dataset", revision=commit), {}
    for entry in hub.HfApi().list_repo_tree(
        repo, folder, recursive=recursive, revision=commit, repo_type="dataset"
    ):
        if isinstance(entry, hub.RepoFile):
            found[entry.path] = HubFile(entry.path, url_of(entry.path), entry.size, entry.blob_id)
        elif not recursive:
            found[f"{entry.path}/"] = HubFile(entry.path, "", 0, "")
    return found


def _download(repo: str, commit: str, path: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, path, repo_type="dataset", revision=commit)).read_bytes()


def read_text(repo: str, path: str, revision: str | None, fetching: Fetching) -> str:
    """A small file of the dataset."""
    return _ask(repo, revision, fetching, lambda info: _download(repo, info.sha, path).decode("utf-8-sig"))


def ask_builder(
    repo: str, commit: str, config: str | None, path: str, fetching: Fetching
) -> tuple[str, dict[str, Any]]:
    """The builder with which `datasets` would read a file, and the options that the card gives it."""

    def question(_: Any) -> tuple[str, dict[str, Any]]:
        import datasets

        builder = datasets.load_dataset_builder(
            f"hf://datasets/{repo}", config, revision=commit, data_files=escape(path)
        )
        usual, given = vars(builder.BUILDER_CONFIG_CLASS()), vars(builder.config)
        names = (field.name for field in dataclasses.fields(builder.config) if field.name not in _DESCRIPTIVE)
        return builder.info.builder_name, {name: given[name] for name in names if given[name] != usual[name]}

    return _ask(repo, commit, fetching, question)
