"""Load the tokenizer through transformers, once, and save it in the form that workers and users open."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardmill.pipelines.storage import describe_file, fingerprint_of
from shardmill.pipelines.tokenizer.builtin import save_bytes_tokenizer
from shardmill.pipelines.tokenizer.engines import EngineName
from shardmill.pipelines.tokenizer.probe import choose_engine
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.manifest import TOKENIZER_FOLDER, TokenizerIdentity


@dataclass(frozen=True)
class FrozenTokenizer:
    definition_path: Path
    identity: TokenizerIdentity
    special_tokens: tuple[str, ...]
    parse_special: bool
    bos: bool
    """Whether documents get BOS, with the default decided."""
    engine: EngineName
    engine_reason: str


def freeze_tokenizer(config: DataConfig, dataset: Path) -> FrozenTokenizer:
    """Save the tokenizer into the folder `dataset`. Call it in a throw-away process: it disables torch."""
    name, tokenizer = _load(config)
    bos = _adds_bos(tokenizer) if config.bos is None else config.bos
    for marker, wanted in (("bos", bos), ("eos", config.eos)):
        if wanted and getattr(tokenizer, f"{marker}_token_id") is None:
            raise TokenizerError(
                f"the tokenizer {name} has no {marker.upper()} token. Pass --no-{marker} to do without, or "
                f"set its `{marker}_token`, call `save_pretrained(DIR)` and pass --tokenizer DIR"
            )
    folder = dataset / TOKENIZER_FOLDER
    _save(tokenizer, folder)
    definition = (folder / "tokenizer.json").read_text("utf-8")
    values = json.loads(definition)
    parse_special = config.special_tokens == "parse"

    def reference(texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special, "verbose": False}
        return list(tokenizer(texts, **options)["input_ids"])

    added = values["added_tokens"]
    engine, reason = choose_engine(
        config.engine, definition, parse_special, [token["content"] for token in added], reference
    )
    bos_id, eos_id, pad_id = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
    identity = TokenizerIdentity(
        name=name,
        fingerprint=fingerprint_of([values, bos_id, eos_id, pad_id]),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        pad_id=pad_id if pad_id is not None else eos_id or 0,
        files=[describe_file(dataset, path) for path in sorted(folder.rglob("*")) if path.is_file()],
    )
    special = tuple(token["content"] for token in added if token["special"])
    return FrozenTokenizer(folder / "tokenizer.json", identity, special, parse_special, bos, engine, reason)


def _load(config: DataConfig) -> tuple[str, Any]:
    """The tokenizer, and a name for it that holds no path."""
    if config.tokenizer_type == "bytes" or config.tokenizer_path == "bytes":
        with tempfile.TemporaryDirectory() as folder:
            save_bytes_tokenizer(Path(folder))
            return "bytes", _from_pretrained(folder)
    location = os.path.expanduser(config.tokenizer_path)
    if os.path.isdir(location):
        return os.path.basename(os.path.abspath(location)), _from_pretrained(location)
    if os.path.exists(location) or location.startswith((".", "/")):
        raise TokenizerError(f"--tokenizer {location} is not a folder; give one that `save_pretrained` wrote")
    return location, _from_pretrained(location)


def _from_pretrained(location: str) -> Any:
    # transformers imports torch wherever it is installed, which takes seconds and serves no tokenizer.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise TokenizerError(
            f"cannot load the tokenizer {location}: {cause}\nCheck its name, log in with `hf auth login` "
            "if it is gated, or pass --tokenizer bytes, which needs no download"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TokenizerError(
            f"the tokenizer {location} ({type(tokenizer).__name__}) has no tokenizer.json form, which both "
            "engines need; choose another --tokenizer"
        )
    # Given only a model's config.json, transformers makes a tokenizer that encodes no text at all.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise TokenizerError(f"the tokenizer {location} has no vocabulary; is its tokenizer.json missing?")
    return tokenizer


def _adds_bos(tokenizer: Any) -> bool:
    marked = tokenizer("a", return_special_tokens_mask=True)
    return bool(marked["special_tokens_mask"][:1] == [1] and marked["input_ids"][0] == tokenizer.bos_token_id)


def _save(tokenizer: Any, folder: Path) -> None:
    # Settings saved for inference or for regularization would cut, pad or randomize documents.
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    tokenizer.save_pretrained(folder)
    # transformers also records where it loaded from, which would make equal builds differ.
    path = folder / "tokenizer_config.json"
    settings = {
        name: value
        for name, value in json.loads(path.read_bytes()).items()
        if name not in ("is_local", "local_files_only", "name_or_path") and not name.endswith("_file")
    }
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
