"""Which template a build uses. It is frozen with the tokenizer, and so goes out with the shards."""

import json
import os
import posixpath
import re
from pathlib import Path

from pydantic import BaseModel

from shardmill.pipelines.kinds.base import SavedTokenizer
from shardmill.pipelines.storage.base import storage_for, store_file
from shardmill.pipelines.tokenizer import FrozenTokenizer
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import TOKENIZER_FOLDER
from shardmill.schemas.settings import Settings

_DEFAULT_FILE = f"{TOKENIZER_FOLDER}/chat_template.jinja"
_MAX_TEMPLATE_BYTES = 2**22
_SHAPING = {"train_on", "special_tokens", "chat_template_kwargs", "chat_date"}


class ChatFormat(BaseModel, frozen=True):
    """With the tokenizer, it is all that turns a conversation into tokens and their mask."""

    templates: dict[str, str]
    """By transformers' names, such as `default` and `tool_use`."""
    named_tokens: dict[str, str]
    """Such as `eos_token`, for the template."""
    pair_bos: list[int]
    pair_eos: list[int]
    """What stands around a plain prompt and its completion."""
    settings: Settings

    @classmethod
    def of(cls, tokenizer: SavedTokenizer, settings: Settings) -> "ChatFormat":
        identity, named_tokens, adds_bos, read = tokenizer
        templates = {
            "default" if file.path == _DEFAULT_FILE else Path(file.path).stem: read(file).decode()
            for file in identity.files
            if file.path.endswith(".jinja")
        }
        return cls(
            templates=templates,
            named_tokens=named_tokens,
            pair_bos=[identity.bos_id] if adds_bos and identity.bos_id is not None else [],
            pair_eos=[] if identity.eos_id is None else [identity.eos_id],
            settings=settings,
        )

    @property
    def fingerprint(self) -> str:
        """It leaves out the row's length, so that the cache serves any."""
        return fingerprint_of(
            [self.model_dump(exclude={"settings"}), self.settings.model_dump(include=_SHAPING)]
        )

    @property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", " ".join(self.templates.values())))


def with_template(tokenizer: FrozenTokenizer, file: str, dataset: str) -> FrozenTokenizer:
    """Put the template in `file` in place of the tokenizer's own, in the folder `dataset`."""
    own = [each for each in tokenizer.identity.files if each.path.endswith(".jinja")]
    source, storage = _read_template(file), storage_for(dataset)
    storage.delete([f"{dataset}/{each.path}" for each in own])
    storage.prune(list({f"{dataset}/{posixpath.dirname(each.path)}" for each in own}))
    files = [each for each in tokenizer.identity.files if each not in own]
    files.append(store_file(dataset, _DEFAULT_FILE, [source.encode()]))
    identity = tokenizer.identity.model_copy(update={"files": sorted(files, key=lambda each: each.path)})
    return tokenizer.model_copy(update={"identity": identity})


def _read_template(file: str) -> str:
    path = Path(os.path.expanduser(file))
    try:
        if path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise ValueError(f"it has over {_MAX_TEMPLATE_BYTES >> 20} MiB")
        source: object = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            source = dict(json.loads(str(source))).get("chat_template")
        if not (isinstance(source, str) and "messages" in source):
            raise ValueError("it holds no template that reads `messages`")
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(
            f"cannot use --chat-template {file:.200}: {getattr(error, 'strerror', None) or error}; "
            "give a model's chat_template.jinja, or a JSON file with its `chat_template`"
        ) from None
    return source
