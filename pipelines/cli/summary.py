"""What `shardmill build` prints at the end."""

import dataclasses
import json

from shardmill.loader import open_folder
from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder, segment_lines
from shardmill.pipelines.audit.overview import count_lines, markers, overview
from shardmill.pipelines.audit.tree import tree_lines
from shardmill.pipelines.build import BuildResult
from shardmill.pipelines.kinds import KINDS
from shardmill.pipelines.launch.forecast import Forecast
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.schemas.quantities import format_size, plural

_SHOWN_CHARACTERS, _SHOWN_LINES = 240, 40
_NOT_SUBMITTED = "Beam has checked and packaged the job. Because of --dry_run, it was not submitted."


def summary_text(result: BuildResult) -> str:
    if result.is_dry_run:
        return _forecast_text(result.forecast) if result.forecast else _NOT_SUBMITTED
    manifest, counts = result.manifest, result.manifest.counts
    if result.compared:
        lines = [f"{result.output_dir} already holds this dataset: building it again gave the same rows."]
    elif result.already_built:
        lines = [f"{result.output_dir} already holds this dataset; nothing to do."]
    else:
        lines = [f"Built {result.output_dir} in {result.report['seconds']:.1f} s."]
    lines.append(
        f"  {plural(counts.documents, 'document')}, {plural(counts.tokens, 'token')} "
        f"({manifest.tokenizer.name}, {manifest.dtype})"
    )
    lines.append(f"  {markers(manifest, result.marker_tokens)}")
    lines += [f"  {line}" for line in count_lines(manifest, _SHOWN_LINES)]
    lines += [f"  {one_line(remark)}" for remark in result.report.get("remarks", [])]
    if reused := not result.already_built and result.report["reused_documents"]:
        lines.append(f"  the tokens of {plural(reused, 'document')} came from the cache")
    if reused := not result.already_built and result.report["reused_shards"]:
        lines.append(f"  {plural(reused, 'shard')} came from a build that did not finish")
    if result.cache_bytes:
        lines.append(
            f"  cache: {format_size(result.cache_bytes)} in {result.cache_dir}, safe to delete between builds"
        )
    trained = {folder: each for folder, each in manifest.all_splits().items() if folder.endswith("train")}
    largest = max(trained, key=lambda folder: trained[folder].rows)
    if manifest.settings.has_masks:
        lines += [
            "",
            f"One {KINDS[manifest.settings.kind].noun}, with what is trained on:",
            *_conversation_lines(result.output_dir, largest),
        ]
    batch_size, location = min(8, trained[largest].rows), result.output_dir
    lines += [
        "",
        "Load it (this needs torch):",
        "",
        "    from shardmill.loader import ShardLoader",
        f"    loader = ShardLoader({location!r}, batch_size={batch_size}, num_workers=2)",
    ]
    return "\n".join(lines)


def _conversation_lines(location: str, split: str) -> list[str]:
    segments = Decoder(Dataset(open_folder(location))).row(split, 0).segments
    lines = segment_lines(min(segments, key=lambda each: each.length), _SHOWN_CHARACTERS)
    if len(lines) > _SHOWN_LINES:
        lines = [*lines[: _SHOWN_LINES // 2], "    ...", *lines[-_SHOWN_LINES // 2 :]]
    return list(map(one_line, lines))


def _forecast_text(forecast: Forecast) -> str:
    size = "of unknown size" if forecast.source_bytes is None else format_size(forecast.source_bytes)
    lines = [
        "Nothing was built. The plan:",
        f"  {plural(forecast.files, 'file')}, {size}, in {plural(forecast.tasks, 'task')}",
    ]
    if not (estimate := forecast.estimate):
        return "\n".join([*lines, "Without the source's size, the rest cannot be estimated."])
    sizes = (estimate.dataset_bytes, estimate.cache_bytes, estimate.peak_bytes)
    dataset, cache, peak = map(format_size, sizes)
    merging = f", after {plural(estimate.merge_rounds, 'merge round')}" if estimate.merge_rounds else ""
    lines += [
        "Estimates, from a sample, for an empty cache:",
        *_filter_lines(forecast),
        f"  {plural(estimate.documents, 'document')}, {plural(estimate.tokens, 'token')}",
        f"  {plural(estimate.shards, 'shard')}{merging}",
        f"  storage: {dataset} of shards, {cache} of cache, {peak} in all at the peak",
    ]
    if forecast.partitions:
        lines += [f"  {line}" for line in tree_lines(forecast.partitions)]
        lines.append("  The sample may have missed small partitions.")
    return "\n".join(lines)


def _filter_lines(forecast: Forecast) -> list[str]:
    records, drops = forecast.sampled_records, forecast.dropped_by_step
    kept = (
        f"  the filters keep {1 - sum(drops.values()) / records:.1%} of {plural(records, 'sampled record')}"
    )
    return [kept, *(f"    {step} drops {n / records:.1%}" for step, n in drops.items())] if drops else []


def summary_json(result: BuildResult) -> str:
    """The manifest without its lists of files, and how the run went. After a dry run, the plan."""
    if result.is_dry_run:
        plan = dataclasses.asdict(result.forecast) if result.forecast else {}
        return json.dumps({"output_dir": result.output_dir, "dry_run": True} | plan, indent=2)
    names = ("engine", "seconds", "reused_documents", "reused_shards", "merge_rounds", "remarks", "warnings")
    run = {name: result.report.get(name) for name in names}
    head = {
        "output_dir": result.output_dir,
        "already_built": result.already_built,
        "compared": result.compared,
    }
    run["cache"] = {"location": result.cache_dir, "bytes": result.cache_bytes}
    return json.dumps(head | run | overview(result.manifest, result.marker_tokens), indent=2)
