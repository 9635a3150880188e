"""Keep frozen and probed tokenizers in the user's cache, so that a second build imports no transformers."""

import contextlib
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import platformdirs

from shardmill.pipelines.fingerprint import fingerprint_of
from shardmill.pipelines.pool import run_apart
from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.storage.disk import Disk
from shardmill.pipelines.tokenizer.freeze import freeze
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, TokenizerError
from shardmill.schemas.manifest import Checksum

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def obtain_tokenizer(config: DataConfig, dataset: str) -> FrozenTokenizer:
    """Put the frozen tokenizer into the folder `dataset`. Call it in a worker, since it sets variables."""
    os.environ |= _QUIET
    location = "bytes" if config.tokenizer_type == "bytes" else os.path.expanduser(config.tokenizer_path)
    name, revision = location, None
    state: object
    if location == "bytes":
        state = "built in"
    elif os.path.isdir(location):
        name, state = os.path.basename(os.path.abspath(location)), _folder_state(location)
    elif os.path.exists(location) or location.startswith((".", "/")):
        raise TokenizerError(f"--tokenizer {location} is not a folder; give one that `save_pretrained` wrote")
    else:
        state = revision = _hub_revision(location)
    key = fingerprint_of(
        [name, state, config.engine, config.special_tokens, config.has_foreign_workers, _software()]
    )
    entry = platformdirs.user_cache_path("shardmill") / "tokenizers" / key
    with contextlib.suppress(OSError, ValueError):  # Absent or damaged: freeze it again.
        return _copy(
            FrozenTokenizer.model_validate_json((entry / "frozen.json").read_bytes()), entry, dataset
        )
    with tempfile.TemporaryDirectory() as folder:
        frozen = run_apart(freeze, name, location, revision, config, Path(folder))
        if state is not None:
            with contextlib.suppress(BuildError):  # A read-only home only costs time.
                _copy(frozen, Path(folder), str(entry))
                Disk().write(f"{entry}/frozen.json", [frozen.model_dump_json().encode()])
        return _copy(frozen, Path(folder), dataset)


def _copy(frozen: FrozenTokenizer, source: Path, target: str) -> FrozenTokenizer:
    for stored in frozen.identity.files:
        data = (source / stored.path).read_bytes()
        if str(Checksum(data)) != stored.checksum:
            raise ValueError(f"{source / stored.path} is damaged")
        storage_for(target).write(f"{target}/{stored.path}", [data])
    return frozen


def _folder_state(folder: str) -> object:
    statuses = {entry.name: entry.stat() for entry in os.scandir(folder) if os.path.exists(entry)}
    return {name: (status.st_ino, status.st_size, status.st_ctime_ns) for name, status in statuses.items()}


def _hub_revision(name: str) -> str | None:
    """The commit that `name` stands for now. If that cannot be had, AutoTokenizer will say why."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "tokenizer_config.json")).parent.name
    except Exception:
        return None


def _software() -> list[str]:
    """What the freeze and the probe depend on, this package's own code included."""
    code = [str(Checksum(path.read_bytes())) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return [*code, *map(version, ("gigatoken", "tokenizers", "transformers"))]
