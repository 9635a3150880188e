"""Load the tokenizer through transformers, once, and save it in the form that workers and users open."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardmill.pipelines.fingerprint import fingerprint_of
from shardmill.pipelines.tokenizer.builtin import save_bytes_tokenizer
from shardmill.pipelines.tokenizer.engines import TokenizersEngine
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.pipelines.tokenizer.probe import choose_engine, sweep
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.manifest import TOKENIZER_FOLDER, Checksum, StoredFile, TokenizerIdentity


def freeze(
    name: str, location: str, revision: str | None, config: DataConfig, dataset: Path
) -> FrozenTokenizer:
    """Save the tokenizer into the folder `dataset`. Call it in a throw-away process: it disables torch."""
    if location == "bytes":
        with tempfile.TemporaryDirectory() as built_in:
            save_bytes_tokenizer(Path(built_in))
            tokenizer = _from_pretrained(built_in, None)
    else:
        tokenizer = _from_pretrained(location, revision)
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
        files=[_describe(dataset, path) for path in sorted(folder.rglob("*")) if path.is_file()],
    )
    special_tokens = tuple(token["content"] for token in added if token["special"])
    return FrozenTokenizer(
        identity=identity,
        special_tokens=special_tokens,
        parse_special=parse_special,
        adds_bos=_adds_bos(tokenizer),
        engine=engine,
        engine_reason=reason,
        witness=sweep(TokenizersEngine(definition, parse_special), special_tokens)
        if config.has_foreign_workers
        else None,
    )


def _describe(dataset: Path, path: Path) -> StoredFile:
    data = path.read_bytes()
    return StoredFile(path=path.relative_to(dataset).as_posix(), size=len(data), checksum=str(Checksum(data)))


def _from_pretrained(location: str, revision: str | None) -> Any:
    # transformers imports torch wherever it is installed, which takes seconds and serves no tokenizer.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=False)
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
