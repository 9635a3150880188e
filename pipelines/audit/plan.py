"""A recipe's plan, as `shardmill plan` shows it."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.loader import PlannedSource, RecipePlan
from shardmill.pipelines.audit.tree import aligned
from shardmill.schemas.quantities import plural

_HEADER = ["Source", "Has", "Tokens", "Share", "Passes"]


def plan_values(plan: RecipePlan) -> dict[str, Any]:
    def listed(sources: Sequence[PlannedSource]) -> list[dict[str, Any]]:
        return [source._asdict() for source in sources]

    stages = [stage._asdict() | {"sources": listed(stage.sources)} for stage in plan.stages]
    return plan._asdict() | {"sources": listed(plan.sources), "stages": stages}


def plan_lines(plan: RecipePlan) -> Iterator[str]:
    length, epoch = plan.max_seq_len, f"{plan.epoch_tokens:,} tokens"
    yield f"{plural(len(plan.sources), 'source')}, in rows of {length:,} tokens. Tokens include padding."
    for number, (start, stop, sources) in enumerate(plan.stages, 1):
        yield ""
        if not sources:
            yield f"Stage {number} would begin at {start:,} tokens, but max_tokens ends the run first."
        elif stop is None:
            yield f"Stage {number}, from {start:,} tokens on, never ends. In every {epoch}:"
        else:
            yield f"Stage {number}, from {start:,} to {stop:,} tokens:"
        yield from _table(sources, length) if sources else ()
    yield ""
    if plan.max_tokens:
        tokens = plan.max_tokens // length * length
        epochs = "" if plan.is_weighted else f", which is {tokens / plan.epoch_tokens:,.2f} epochs"
        yield f"The whole run from its start, of {tokens:,} tokens{epochs}:"
    elif plan.is_weighted:
        yield f"Without max_tokens the run never ends. In its first {epoch}, as many as the sources have:"
    else:
        yield f"One epoch, of {epoch}:"
    yield from _table(plan.sources, length)


def _table(sources: Sequence[PlannedSource], length: int) -> list[str]:
    rows = [_HEADER]
    for label, below in _tree(sources, "", ""):
        stored, share = sum(each.rows for each in below), sum(each.share for each in below)
        passes = sum(each.passes * each.rows for each in below) / max(1, stored)
        tokens = (f"{count:,}" for count in (stored * length, sum(each.tokens for each in below)))
        rows.append([label, *tokens, f"{_rounded(100 * share)}%", _rounded(passes)])
    return aligned(rows)


def _tree(
    sources: Sequence[PlannedSource], above: str, indent: str
) -> Iterator[tuple[str, list[PlannedSource]]]:
    """Each line's label and sources. A folder with only one thing in it shares that one's line."""
    branches: dict[str, list[PlannedSource]] = {}
    for source in sources:
        name, slash, _ = source.name.removeprefix(above).partition("/")
        branches.setdefault(name + slash, []).append(source)
    for below in branches.values():
        common = posixpath.commonprefix([source.name for source in below])
        path = common if len(below) == 1 else common[: common.rfind("/") + 1]
        yield indent + path.removeprefix(above), below
        if len(below) > 1:
            yield from _tree(below, path, f"{indent}  ")


def _rounded(value: float) -> str:
    """A tiny share must not look like none."""
    return f"{value:.2g}" if 0 < value < 0.1 else f"{value:,.2f}"
