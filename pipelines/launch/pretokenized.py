"""What a corpus of tokens decides of a build's settings, and which settings it rules out."""

import itertools
from typing import Any

from shardmill.pipelines.kinds.base import Kind
from shardmill.pipelines.kinds.tokens import TakeIds, Tokens, has_untrained_token, ids_column
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.sources.built import BuiltDatasets
from shardmill.pipelines.sources.files import FileSource, measure
from shardmill.pipelines.sources.formats.flat_ids import FlatIds
from shardmill.pipelines.sources.formats.megatron import Megatron
from shardmill.pipelines.sources.formats.token_ids import IdsColumn
from shardmill.pipelines.tokenizer import FrozenTokenizer, TokenizerRequest
from shardmill.schemas.config import CHAT_FIELDS, DataConfig
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.manifest import TokenizerIdentity, stop_ids_of

_NEED_TEXT = ("transform", "template", "decontaminate", "special_tokens", "bos", *CHAT_FIELDS[:-1])
_NEED_FILES = ("include", "exclude", "eos_token", "token_dtype", "format", "dataset_config", "text_column")
_SAMPLED_FILES, _SAMPLED_RECORDS = 8, 500


def settled(config: DataConfig, source: TextSource | None, tokenizer: TokenizerIdentity | None) -> DataConfig:
    """`config`, with what its source decides. Records are looked at only once the tokenizer is known."""
    if isinstance(source, BuiltDatasets):
        changes = _inherited(config, source)
    elif config.pretokenized:
        changes = _from_files(config, source, tokenizer)
    else:
        if not config.chat and config.too_long != "drop":
            raise ConfigError("--too-long is for conversations; pass --chat too")
        _refuse(config, ("labels", "token_dtype"), "is for token ids; pass --pretokenized too")
        return config
    _refuse(config, _NEED_TEXT, "needs text, and this corpus has only token ids; leave it out")
    if config.dedup == "near":
        raise ConfigError("--dedup near needs text, and this corpus has only token ids; use --dedup exact")
    config = config.model_copy(update=changes)
    if config.labels and config.packing == "concat" and "packing" in config.model_fields_set:
        raise ConfigError("--packing concat would part answers from their prompts; use best-fit or pad")
    return config


def with_source_tokenizer(
    request: TokenizerRequest, config: DataConfig, source: TextSource | None
) -> TokenizerRequest:
    """It also raises for what `settled` would, before a tokenizer is fetched."""
    settled_config = settled(config, source, None)
    if not isinstance(source, BuiltDatasets):
        return request
    request = request._replace(ends_documents=False, encodes_text=False)
    if _names_tokenizer(settled_config):
        return request
    # A chat dataset's has the template.
    chosen = max(source.datasets, key=lambda each: each.manifest.settings.has_masks)
    return request._replace(stored=chosen.tokenizer())


def inherit(kind: Kind, tokenizer: FrozenTokenizer, source: TextSource | None) -> None:
    """Tell the kind what its source datasets know."""
    if not (isinstance(source, BuiltDatasets) and isinstance(kind, Tokens)):
        return
    first = source.datasets[0]
    if first.manifest.tokenizer.fingerprint != tokenizer.identity.fingerprint:
        raise ConfigError(
            f"{first.location} has the tokenizer {first.manifest.tokenizer.name}, and --tokenizer names "
            "another; leave it out. To change the tokenizer, build from the corpus"
        )
    kind.inherited_stop_ids = stop_ids_of(each.manifest for each in source.datasets)
    kind.has_held_out = source.has_held_out
    kind.may_repeat_held_out = source.has_held_out and len(source.datasets) > 1


def _inherited(config: DataConfig, source: BuiltDatasets) -> dict[str, Any]:
    _refuse(config, _NEED_FILES, "does not apply to a dataset that shardmill built; leave it out")
    if source.has_held_out:
        advice = "and the dataset has a validation split, which is kept. To choose anew from all: --split all"
        _refuse(config, ("val_size", "val_fraction"), f"would hold out more, {advice}")
    theirs = [each.manifest.settings for each in source.datasets]
    changes: dict[str, Any] = {"pretokenized": True, "eos": False}
    if config.labels is None and any(each.has_masks for each in theirs):
        changes["labels"] = True
    if "max_seq_len" not in config.model_fields_set:
        if len(lengths := {each.max_seq_len for each in theirs}) > 1:
            raise ConfigError(
                f"the datasets have rows of {sorted(lengths)} tokens; choose with --max-seq-len"
            )
        changes["max_seq_len"] = lengths.pop()
    # Of plain text, `pad` would cut off more. Of conversations, it is what keeps them apart in any model.
    packings = {each.packing if each.has_masks or each.packing != "pad" else "concat" for each in theirs}
    if "packing" not in config.model_fields_set and packings in ({"best-fit"}, {"pad"}):
        changes["packing"] = packings.pop()
    return changes


def _from_files(
    config: DataConfig, source: TextSource | None, tokenizer: TokenizerIdentity | None
) -> dict[str, Any]:
    if not isinstance(source, FileSource) or type(source).iter_texts is not FileSource.iter_texts:
        raise ConfigError("--pretokenized reads files, and this source gives texts; leave it out")
    if not _names_tokenizer(config):
        raise ConfigError("--pretokenized needs --tokenizer, to name the one that made the ids")
    if len(config.text_columns) > 1:
        raise ConfigError("with --pretokenized, --text-column names the one column that has the ids")
    if config.labels is not None or tokenizer is None:
        return {}
    column = ids_column(config.text_columns, tokenizer)
    return {"labels": True} if _has_masks(source, column) else {}


def _has_masks(source: FileSource, column: IdsColumn) -> bool:
    """By the first records of a few files. A later one that has a mask stops the build."""
    columns = TakeIds(column, False, True).columns
    tables = [piece for piece in source.files if not isinstance(piece, FlatIds | Megatron)]
    return any(
        has_untrained_token(record.fields, column)
        for piece in measure(tables[:: max(1, -(-len(tables) // _SAMPLED_FILES))])
        for record in itertools.islice(piece.records(lambda size: None, columns), _SAMPLED_RECORDS)
    )


def _names_tokenizer(config: DataConfig) -> bool:
    return bool(config.model_fields_set & {"tokenizer_path", "tokenizer_type"})


def _refuse(config: DataConfig, fields: tuple[str, ...], reason: str) -> None:
    for name in fields:
        value = getattr(config, name)
        if value != DataConfig.model_fields[name].default and (value or name != "bos"):
            raise ConfigError(f"--{DataConfig.flag(name)} {reason}")
