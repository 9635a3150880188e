"""Whether a model, and the tokenizer that is saved with it, read the shards' ids as they were meant."""

import contextlib
import json
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from shardmill.loader.reader import ShardReader
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.manifest import TOKENIZER_FOLDER

_REMEDY = "If the model is meant to learn these ids from scratch, pass check_tokenizer=False"


def require_same_vocabulary(reader: ShardReader, model: Any, processing_class: Any) -> None:
    """A model has no tokenizer but the one in the folder or repository that it came from, if that has any."""
    identity, location = reader.manifest.tokenizer, reader.folder.location
    shards = f"the shards in {location}, of the tokenizer {identity.name}"
    folder = f"{location}/{reader.manifest.at_top(TOKENIZER_FOLDER)}"
    given, own = getattr(processing_class, "tokenizer", processing_class), _tokenizer_of(model)
    if isinstance(given, PreTrainedTokenizerBase) and (difference := _difference(reader, given, True)):
        raise ConfigError(
            f"processing_class is another tokenizer than that of {shards}: {difference}. Pass "
            f"AutoTokenizer.from_pretrained({folder!r}), or build the shards with yours"
        )
    if own and (difference := _difference(reader, own, False)):
        raise ConfigError(
            f"the model {model.name_or_path} has another tokenizer than {shards}: {difference}. Build them "
            f"with --tokenizer {model.name_or_path}. {_REMEDY}"
        )
    config = (
        model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    )
    # Some models lack an embedding for the last tokens of their own tokenizer.
    if (size := getattr(config, "vocab_size", None)) and max(size, len(own or ())) < identity.vocab_size:
        raise ConfigError(
            f"the model has {size:,} embeddings, and {shards}, have {identity.vocab_size:,} ids. If you "
            f"added tokens, call model.resize_token_embeddings({identity.vocab_size}); otherwise build the "
            "shards with the model's tokenizer"
        )


def _tokenizer_of(model: Any) -> Any:
    if name := getattr(model, "name_or_path", None):
        with contextlib.suppress(Exception):  # A folder may lack one, and each kind fails in its own way.
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # From a configuration alone, transformers 5 makes one with only the special tokens.
            return tokenizer if len(tokenizer) > 2 * len(tokenizer.added_tokens_decoder) else None
    return None


def _difference(reader: ShardReader, tokenizer: Any, with_added: bool) -> str | None:
    """A chat model often renames the spare added tokens of its base model, which does no harm."""
    file = reader.manifest.tokenizer.definition()
    definition = json.loads(reader.folder.read(file.path, file.size).to_pybytes())
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        ours = {id_: token for token, id_ in vocabulary.items()}
    else:
        ours = {id_: token for id_, (token, _) in enumerate(vocabulary)}
    added = {each["id"]: each["content"] for each in definition["added_tokens"]}
    theirs = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    ignored = set() if with_added else added.keys() | tokenizer.added_tokens_decoder.keys()
    for id_, token in sorted((ours | added).items()):
        if id_ not in ignored and theirs.get(id_, None if with_added else token) != token:
            return f"id {id_} is {token!r} in the shards, and {theirs.get(id_)!r} there"
    return None
