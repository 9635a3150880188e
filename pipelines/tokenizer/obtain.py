"""From --tokenizer to a frozen tokenizer in the dataset's draft."""

import contextlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from shardmill.pipelines.runtime import events
from shardmill.pipelines.runtime.code_version import engine_versions
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.storage.library_locks import optional_locks
from shardmill.pipelines.tokenizer.cache import entry_for, remember
from shardmill.pipelines.tokenizer.encoder import EngineChoice
from shardmill.pipelines.tokenizer.frozen import PROBE_FILE, FrozenTokenizer, read_frozen_file
from shardmill.pipelines.tokenizer.markers import document_token, remark_on_eos, with_eos_token
from shardmill.schemas.errors import BuildError, TokenizerError
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import TokenizerIdentity
from shardmill.schemas.vocabulary import token_ids

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_NO_ENGINE = EngineChoice(name="none", reason="the corpus is tokenized already")


class TokenizerRequest(NamedTuple):
    location: str
    """`bytes`, a Hub name, a folder or a file."""
    engine: str = "auto"
    parse_special: bool = False
    eos_token: str | None = None
    ends_documents: bool = True
    """Whether the build puts EOS after each document."""
    has_foreign_workers: bool = False
    """Whether tasks may run with other libraries than this process has."""
    encodes_text: bool = True
    stored: tuple[TokenizerIdentity, list[bytes]] | None = None
    """A dataset's, with its files, in place of `location`. It is copied as it is, and encodes nothing."""


def obtain_tokenizer(request: TokenizerRequest, dataset: str) -> FrozenTokenizer:
    """Put the frozen tokenizer into the folder `dataset`. Call it in a worker, since it sets variables."""
    os.environ |= _QUIET
    if request.stored:
        return _adopt(*request.stored, dataset)
    frozen = _with_document_token(_recall_or_freeze(request, dataset), request, dataset)
    return frozen if request.encodes_text else frozen.model_copy(update={"engine": _NO_ENGINE, "remarks": ()})


def _adopt(identity: TokenizerIdentity, contents: list[bytes], dataset: str) -> FrozenTokenizer:
    for file, content in zip(identity.files, contents, strict=True):
        storage_for(dataset).write(f"{dataset}/{file.path}", [content])
    ids = token_ids(json.loads(read_frozen_file(identity.definition(), dataset)))
    tokens: dict[int | None, str] = {id_: token for token, id_ in ids.items()}
    return FrozenTokenizer(
        identity=identity,
        bos_token=tokens.get(identity.bos_id),
        eos_token=tokens.get(identity.eos_id),
        adds_bos=False,
        eos_ends_turns=False,
        special_tokens=(),
        named_tokens={},
        parse_special=True,
        unsplittable={},
        engine=_NO_ENGINE,
        probed_versions=engine_versions(),
        probe=StoredFile(path=PROBE_FILE, size=0, checksum=""),
    )


def _with_document_token(frozen: FrozenTokenizer, request: TokenizerRequest, dataset: str) -> FrozenTokenizer:
    token = request.eos_token
    if token is None and frozen.eos_ends_turns and request.ends_documents:
        token = document_token(frozen)
    if token is None:
        return frozen
    used = with_eos_token(frozen, frozen.definition(dataset), token)
    return remark_on_eos(frozen, used) if request.ends_documents else used


def _recall_or_freeze(request: TokenizerRequest, dataset: str) -> FrozenTokenizer:
    location = "bytes" if request.location == "bytes" else _folder_or_file(request.location)
    name, revision = location, None
    state: object
    if location == "bytes":
        state = "built in"
    elif os.path.exists(location):
        name, state = os.path.basename(os.path.abspath(location)), _local_state(Path(location))
    elif location.startswith((".", "/")) or location.endswith(".json"):
        raise TokenizerError(
            f"--tokenizer {location} does not exist; give a folder that `save_pretrained` wrote, or a "
            "tokenizer.json"
        )
    else:
        state = revision = _hub_revision(location)
    entry = entry_for(name, state, request.engine, request.parse_special, version("transformers"))
    with contextlib.suppress(OSError, ValueError, TokenizerError):  # Absent or damaged: freeze it again.
        frozen = FrozenTokenizer.model_validate_json((entry / "frozen.json").read_bytes())
        return _copy(frozen, str(entry), dataset, _needs_probe(frozen, request.has_foreign_workers))

    from shardmill.pipelines.tokenizer.freeze import freeze

    events.note(f"Comparing the engines with AutoTokenizer for {name}; the result is kept for these settings")
    with tempfile.TemporaryDirectory() as folder:
        frozen = run_in_subprocess(
            freeze, name, location, revision, request.engine, request.parse_special, Path(folder)
        )
        if state is not None:
            with contextlib.suppress(BuildError):
                _copy(frozen, folder, str(entry), with_probe=True)
                remember(entry / "frozen.json", frozen.model_dump_json())
        return _copy(frozen, folder, dataset, _needs_probe(frozen, request.has_foreign_workers))


def _needs_probe(frozen: FrozenTokenizer, has_foreign_workers: bool) -> bool:
    """Whether workers with other libraries may run the tasks."""
    return has_foreign_workers or frozen.engine.name != "gigatoken"


def _copy(frozen: FrozenTokenizer, source: str, target: str, with_probe: bool) -> FrozenTokenizer:
    for stored in [*frozen.identity.files, frozen.probe] if with_probe else frozen.identity.files:
        storage_for(target).write(f"{target}/{stored.path}", [read_frozen_file(stored, source)])
    return frozen


def _folder_or_file(location: str) -> str:
    """A tokenizer's file stands for its folder where that has the rest, such as which token is EOS."""
    path = Path(os.path.expanduser(location))
    if not path.is_file() or (path.name != "tokenizer.json" and path.suffix != ".model"):
        return os.path.expanduser(location)
    has_config = any(path.with_name(name).exists() for name in ("tokenizer_config.json", "config.json"))
    if path.suffix == ".model":
        vocabularies = (*path.parent.glob("*.model"), *path.parent.glob("vocab.*"))
        others = [each for each in (path.with_name("tokenizer.json"), *vocabularies) if each != path]
        if other := next(filter(Path.exists, others), None):
            raise TokenizerError(
                f"AutoTokenizer reads a whole folder, and might take {other.name} in place of {path.name}; "
                f"pass --tokenizer {path.parent}, or put the file and its config in a folder of their own"
            )
        if not has_config:
            raise TokenizerError(
                f"{location} does not say which kind of tokenizer it belongs to; put the model's "
                "tokenizer_config.json or config.json beside it"
            )
    return os.path.abspath(path.parent) if has_config else os.path.expanduser(location)


def _local_state(location: Path) -> object:
    paths = location.iterdir() if location.is_dir() else [location]
    statuses = {path.name: path.stat() for path in paths if path.exists()}
    return {name: (status.st_ino, status.st_size, status.st_ctime_ns) for name, status in statuses.items()}


@optional_locks()
def _hub_revision(name: str) -> str | None:
    """The commit that `name` stands for now. If that cannot be had, AutoTokenizer will say why."""
    from huggingface_hub import hf_hub_download

    for file in ("tokenizer_config.json", "config.json"):
        with contextlib.suppress(Exception):
            return Path(hf_hub_download(name, file)).parent.name
    return None
