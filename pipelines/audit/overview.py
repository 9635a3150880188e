"""A dataset at a glance, from its manifest alone."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from shardmill.pipelines.audit.tree import sizes_of, tree_lines
from shardmill.schemas.manifest import OTHER_PARTITIONS, Manifest
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.splits import Split

MarkerTokens = tuple[str | None, str | None]
"""How BOS and EOS are spelt."""
# The reasons that are not here, such as a malformed record, come first.
_FUNNEL = [
    *("transform", "where", "missing_text", "not_text", "empty", "fraction", "contaminated", "no_tokens"),
    *("bad_conversation", "nothing_to_train", "bad_partition", "too_long"),
    *("duplicate", "near_duplicate", "validation_copy"),
    OTHER_PARTITIONS,
]


def overview(manifest: Manifest, tokens: MarkerTokens) -> dict[str, Any]:
    """The manifest without its lists of files."""
    no_files = {"splits": {"__all__": {"files"}}}
    lists: Any = {"tokenizer": {"files"}, "dedup_index": {"files"}, "dropped": True, "pointers": True}
    values = manifest.model_dump(exclude=no_files | lists | {"partitions": {"__all__": no_files}})
    for name, (documents, stored_tokens, *_) in sizes_of(manifest).items():
        values["partitions"][name] |= {"documents": documents, "tokens": stored_tokens}
    values["tokenizer"] |= {"bos_token": tokens[0], "eos_token": tokens[1]}
    return values


def markers(manifest: Manifest, tokens: MarkerTokens) -> str:
    """Such as `no BOS, EOS is <|endoftext|> (id 50256)`."""
    settings, tokenizer = manifest.settings, manifest.tokenizer
    if settings.kind_summary:
        return settings.kind_summary
    both = zip(
        ("BOS", "EOS"),
        (settings.bos, settings.eos),
        tokens,
        (tokenizer.bos_id, tokenizer.eos_id),
        strict=True,
    )
    return ", ".join(
        f"{name} is {json.dumps(token, ensure_ascii=False)[1:-1]} (id {id_})" if is_added else f"no {name}"
        for name, is_added, token, id_ in both
    )


def facts(manifest: Manifest, tokens: MarkerTokens) -> dict[str, str]:
    settings, tokenizer, source = manifest.settings, manifest.tokenizer, manifest.source
    kind = {"hf": "Hugging Face Hub", "local": "files"}.get(source.kind, source.kind)
    records = plural(manifest.counts.records, "record")
    spelt = "encoded as those tokens" if settings.special_tokens == "parse" else "encoded as ordinary text"
    return {
        "source": f"{kind}; {records} in {plural(source.files, 'file')}",
        "tokenizer": f"{tokenizer.name}, vocabulary of {tokenizer.vocab_size:,}, stored as {manifest.dtype}",
        settings.kind if settings.kind_summary else "added to each document": markers(manifest, tokens),
        **({} if settings.pretokenized else {"special tokens in the text": spelt}),
        "row length": plural(settings.max_seq_len, "token"),
        "packing": f"{settings.packing}, padded with id {tokenizer.pad_id}",
        "document order": f"shuffled with seed {settings.seed}" if settings.shuffle else "as in the corpus",
        **({"cleaning": " ".join(manifest.recipe_flags())} if manifest.recipe_flags() else {}),
        **({"partitioned by": settings.partition_by} if settings.partition_by else {}),
        "size on disk": format_size(
            sum(file.size for file in manifest.files() if not file.path.startswith("../"))
        ),
        "fingerprint": manifest.fingerprint,
    }


def totals(manifest: Manifest) -> dict[str, Split]:
    """By split, the sums over the partitions. `rows_per_shard` means nothing if there are several."""
    found: dict[str, Split] = {}
    for folder, split in manifest.all_splits().items():
        if before := found.get(name := posixpath.basename(folder)):
            split = split.model_copy(
                update={key: value + dict(before)[key] for key, value in split if value is not None}
            )
        found[name] = split
    return dict(sorted(found.items()))


def count_lines(manifest: Manifest, most_partitions: int | None = None) -> list[str]:
    """What was stored, and what was not."""
    counts, lines = manifest.counts, []
    for name, split in totals(manifest).items():
        lines += [f"{name}: {_shards(split, manifest)}", f"  {_filling(split)}"]
    if manifest.partitions:
        lines += tree_lines(sizes_of(manifest), most_partitions)
    if counts.truncated_tokens:
        share = counts.truncated_tokens / (counts.tokens + counts.truncated_tokens)
        lines.append(
            f"truncated: {plural(counts.truncated_documents, 'document')} lost "
            f"{plural(counts.truncated_tokens, 'token')}, {share:.1%} of all"
        )
    if manifest.partition:
        lines.append("the records below are those of the whole dataset")
    if manifest.recipe_flags():
        lines += _funnel_lines(manifest)
    elif counts.skipped:
        reasons = (f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.skipped.items())
        lines.append(f"skipped: {', '.join(reasons)}")
    lines += [f"  {bad.file}, record {bad.record}: {bad.reason}" for bad in manifest.bad_records[:3]]
    if manifest.bad_records[3:]:
        lines.append(f"  manifest.json lists {len(manifest.bad_records):,} of them, under bad_records")
    if counts.repaired:
        lines.append(f"{plural(counts.repaired, 'document')} had a lone surrogate, stored as U+FFFD")
    if counts.with_special_tokens:
        documents = plural(counts.with_special_tokens, "document")
        lines.append(f"in {documents}, the spelling of a special token became that token")
    return lines


def funnel(manifest: Manifest) -> Iterator[tuple[str, int, int]]:
    """Each reason in the order of the steps, the records that it left out, and those that remain."""
    skipped, left = manifest.counts.skipped, manifest.counts.records
    for reason in sorted(skipped, key=lambda reason: _FUNNEL.index(reason) if reason in _FUNNEL else -1):
        left -= skipped[reason]
        yield reason.replace("_", " "), skipped[reason], left


def _funnel_lines(manifest: Manifest) -> list[str]:
    counts, width = manifest.counts, len(f"-{manifest.counts.records:,}")
    lines = [
        f"{counts.records:>{width},} {'record' if counts.records == 1 else 'records'} read",
        *(
            f"{-count:>{width},} {reason:<16} {left / counts.records:6.1%} left"
            for reason, count, left in funnel(manifest)
        ),
        f"{counts.documents:>{width},} {'document' if counts.documents == 1 else 'documents'} stored, "
        f"as {plural(counts.tokens, 'token')}",
    ]
    if manifest.dropped:
        lines.append("`shardmill inspect --dropped` shows examples")
    return ["from records to tokens:", *(f"  {line}" for line in lines)]


def _shards(split: Split, manifest: Manifest) -> str:
    max_seq_len = manifest.settings.max_seq_len
    if manifest.partitions:
        return f"{plural(split.rows, 'row')} x {max_seq_len:,} tokens, in {plural(split.num_shards, 'shard')}"
    tail = split.rows - split.num_shards * split.rows_per_shard
    shape = f"{plural(split.rows_per_shard, 'row')} x {max_seq_len:,} tokens"
    shards = f"{plural(split.num_shards, 'shard')} of {shape}, {format_size(split.files[0].size)} each"
    return f"{shards}, and {plural(tail, 'more row')} in tail.arrow" if tail else shards


def _filling(split: Split) -> str:
    cut = "" if split.cut_documents is None else f" ({split.cut_documents:,} split across rows)"
    padding = split.padding / (split.tokens + split.padding)
    trained = "" if split.trained_tokens is None else f" ({split.trained_tokens / split.tokens:.1%} trained)"
    tokens = f"{plural(split.tokens, 'token')}{trained}"
    return f"{plural(split.documents, 'document')}{cut}, {tokens}, {padding:.2%} padding"
