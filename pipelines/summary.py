"""What `shardmill build` prints at the end."""

import json

from shardmill.pipelines.build import BuildResult
from shardmill.schemas.quantities import format_size, plural


def summary_text(result: BuildResult) -> str:
    manifest, counts = result.manifest, result.manifest.counts
    if result.already_built:
        lines = [f"{result.output_dir} already holds this dataset; nothing to do."]
    else:
        lines = [f"Built {result.output_dir} in {result.report['seconds']:.1f} s."]
    lines.append(
        f"  {plural(counts.documents, 'document')}, {plural(counts.tokens, 'token')} "
        f"({manifest.tokenizer.name}, {manifest.dtype})"
    )
    for name, split in manifest.splits.items():
        tail = split.rows - split.num_shards * split.rows_per_shard
        lines.append(
            f"  {name}: {plural(split.num_shards, 'shard')} of {plural(split.rows_per_shard, 'row')} "
            f"x {manifest.settings.max_seq_len:,} tokens, {format_size(split.files[0].size)} each"
            + (f", and a tail of {plural(tail, 'row')}" if tail else "")
        )
    if counts.skipped:
        reasons = (f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.skipped.items())
        lines.append(f"  skipped: {', '.join(reasons)}")
    lines += [f"    {bad.file}, record {bad.record}: {bad.reason}" for bad in manifest.bad_records[:3]]
    if manifest.bad_records[3:]:
        lines.append(f"    manifest.json lists {len(manifest.bad_records):,} of them, under bad_records")
    if counts.repaired:
        lines.append(f"  {plural(counts.repaired, 'document')} had a lone surrogate, stored as U+FFFD")
    batch_size = min(8, manifest.splits["train"].rows)
    lines += [
        "",
        "Load it (this needs torch):",
        "",
        "    from shardmill.loader import ShardLoader",
        f"    loader = ShardLoader({result.output_dir!r}, batch_size={batch_size}, num_workers=2)",
    ]
    return "\n".join(lines)


def summary_json(result: BuildResult) -> str:
    """The manifest without its lists of files, and how the run went."""
    files = {"splits": {"__all__": {"files"}}, "tokenizer": {"files"}}
    run = {name: result.report.get(name) for name in ("engine", "seconds", "warnings")}
    head = {"output_dir": result.output_dir, "already_built": result.already_built}
    return json.dumps(head | run | result.manifest.model_dump(exclude=files), indent=2)  # type: ignore[arg-type]
