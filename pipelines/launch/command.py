"""The command that builds a dataset again, for its card. It has no path, host or secret."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence

from shardmill.pipelines.output.card import CORPUS, THIS_DATASET
from shardmill.schemas.config import DataConfig, ReadSettings
from shardmill.schemas.io.hub import parse_hub_url
from shardmill.schemas.manifest import TOKENIZER_FOLDER, RecipeStep
from shardmill.schemas.settings import Settings

# Given even at its default, each of these answers a question that would stop the build.
_ANSWERS = ("special_tokens", "too_long")
# Token ids need their tokenizer named, and a dataset as the corpus brings its own length and packing.
_ANSWERS_FOR_TOKENS = (*_ANSWERS, "tokenizer_path", "max_seq_len", "packing")


def build_command(
    config: DataConfig, kind: str, revision: str | None, recipe: Sequence[RecipeStep], is_tokens: bool
) -> list[str]:
    """One line for each setting that shapes the bytes and is not at its default."""
    corpus = {"demo": "demo", "hf": config.dataset_name}.get(kind) or CORPUS
    if kind == "hf" and corpus.count("/") > 1:
        corpus = f"hf://{corpus}"
    values: list[tuple[str, object]] = [("revision", revision or config.revision)]
    if kind not in ("demo", "hf", "local"):
        values.append(("data_source", kind))
    values += [(name, getattr(config, name)) for name in ReadSettings.model_fields]
    values += _steps(recipe, config.decontaminate)
    values.append(("tokenizer_path", _tokenizer(config)))
    settings = config.settings()
    values += [(name, getattr(settings, name)) for name in Settings.model_fields]
    answers = _ANSWERS_FOR_TOKENS if is_tokens else _ANSWERS
    flags = [
        _flag(name, item)
        for name, value in values
        if _items(value) != _items(DataConfig.model_fields[name].default)
        or (name in answers and name in config.model_fields_set)
        for item in _items(value)
    ]
    return [f"shardmill build {_quoted(corpus)} --out DIR", *flags]


def _items(value: object) -> list[object]:
    """A setting that is a list repeats its flag."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _steps(recipe: Sequence[RecipeStep], benchmarks: Sequence[str]) -> Iterator[tuple[str, str]]:
    """As the recipe has them, without secrets. Only a Hub benchmark gets its revision and folder back."""
    unused = list(dict.fromkeys(benchmarks))
    for step in recipe:
        # Of the benchmarks, only those on the Hub have a slash in the recipe.
        is_on_hub = step.step == "decontaminate" and "/" in step.value
        spellings = (given for given in unused if is_on_hub and _names_repository(given, step.value))
        if given := next(spellings, None):
            unused.remove(given)
        yield step.step, given or step.value


def _names_repository(given: str, repository: str) -> bool:
    return given == repository or (given.startswith("hf://") and parse_hub_url(given)[0] == repository)


def _tokenizer(config: DataConfig) -> str:
    """The dataset's copy stands in for local files, and has the chat template that was used."""
    name = config.tokenizer
    is_local = name != "bytes" and os.path.lexists(os.path.expanduser(name))
    return f"{THIS_DATASET}/{TOKENIZER_FOLDER}" if is_local or config.chat_template else name


def _flag(name: str, value: object) -> str:
    flag = DataConfig.flag(name)
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    return f"--{flag} {_quoted(text)}"


def _quoted(text: str) -> str:
    """One word of bash, on one line, with no control character."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        char
        if char.isprintable() and char not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in text
    )
    return f"$'{''.join(escaped)}'"
