"""One self-contained HTML page about a dataset. It has no script, and its policy lets none run."""

import html
import itertools
from collections.abc import Iterable, Iterator, Sequence

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder, Row, Segment
from shardmill.pipelines.audit.overview import facts, funnel, totals
from shardmill.pipelines.audit.sample import TokenSample, sample_tokens
from shardmill.pipelines.audit.tree import sizes_of, tree_rows
from shardmill.pipelines.runtime.terminal import printable
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.splits import Split, length_edges

MARK = '<meta name="generator" content="shardmill">'

_SAMPLED_SHARDS, _ROWS_PER_SHARD = 3, 2
_MOST_SEGMENTS, _MOST_SPANS, _MOST_CHARACTERS = 40, 60, 700
_COLOURS, _MOST_FILES = 6, 10
_PLOT_LEFT = 100
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --blue: #3b74c4; --orange: #d9822b; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; } h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem; }
h3 { font-size: 1rem; margin: 1.2rem 0 .4rem; } p { margin: .4rem 0; }
table { border-collapse: collapse; } td, th { padding: .15rem 1.2rem .15rem 0; text-align: left; }
tr { border-bottom: 1px solid var(--line); } td { overflow-wrap: anywhere; }
td:first-child { min-width: 6em; } .tree td { white-space: pre; }
.numbers :is(td, th) + * { text-align: right; font-variant-numeric: tabular-nums; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
.fits { fill: var(--blue); } .longer { fill: var(--orange); }
.strip { display: flex; height: .8rem; margin-bottom: .3rem; } .strip i { background: rgb(var(--c)); }
.segment { background: rgb(var(--c) / .16); border-left: 4px solid rgb(var(--c)); padding: .3rem .6rem; }
.segment pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12.5px; }
.segment pre { max-height: 11rem; overflow: auto; } small { overflow-wrap: anywhere; opacity: .75; }
mark { background: CanvasText; color: Canvas; border-radius: 3px; padding: 0 .25rem; }
.trained { background: #f5c51866; text-decoration: underline; } .trained mark { background: #b8860b; }
.c0 { --c: 59 116 196 } .c1 { --c: 217 130 43 } .c2 { --c: 42 157 112 } .c3 { --c: 176 88 176 }
.c4 { --c: 200 72 72 } .c5 { --c: 160 150 40 } .padding { --c: 170 170 170 }
"""


def report_page(dataset: Dataset) -> str:
    manifest, decoder = dataset.manifest, Decoder(dataset)
    splits = totals(manifest)
    shown = next(iter(splits))  # A small partition may be all in validation.
    sample = sample_tokens(dataset, decoder, shown)
    title = _text(dataset.location.rpartition("/")[2])
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            MARK,
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}: shardmill report</title><style>{_STYLE}</style><h1>{title}</h1>",
            _table(None, (facts(manifest, dataset.marker_tokens) | _bytes_per_token(sample)).items()),
            *(["<h2>Partitions</h2>", _tree(manifest)] if manifest.partitions else []),
            "<h2>Records and tokens</h2>",
            *(
                ["<p>Records that were not stored are those of the whole dataset.</p>"]
                if manifest.partition
                else []
            ),
            _accounts(manifest),
            *([_FUNNEL_TITLE, _funnel(manifest)] if manifest.recipe_flags() else []),
            "<h2>Largest source files</h2>",
            _largest_files(dataset, sample, shown),
            "<h2>Document lengths</h2>",
            _length_chart(manifest),
            "<h2>Padding and split documents</h2>",
            _table(_FILLING, (_filling(manifest, *each) for each in splits.items())),
            "<h2>Shards</h2>",
            _table(_SIZES, (_sizes(*each) for each in dataset.all_splits.items())),
            "<h2>Sample training rows</h2><p>Each colour is a document, and grey is padding.</p>",
            *([_MASK_LEGEND] if manifest.settings.has_masks else []),
            *(_row(decoder.row(*place)) for place in _sampled_rows(dataset.splits_named(shown))),
            "</html>\n",
        ]
    )


def _text(value: object) -> str:
    """Every value that is not our own markup goes through here."""
    return "\t".join(html.escape(printable(part)) for part in str(value).split("\t"))


def _table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        spelt = (f"{cell:,}" if isinstance(cell, int) else cell for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in spelt)}</tr>"

    top = f'<table class="numbers">{line("th", header)}' if header else "<table>"
    return "\n".join([top, *(line("td", cells) for cells in rows), "</table>"])


def _tree(manifest: Manifest) -> str:
    header, *rows = tree_rows(sizes_of(manifest))
    return f'<div class="tree">{_table(header, rows)}</div>'


def _accounts(manifest: Manifest) -> str:
    counts, markers = manifest.counts, manifest.settings.markers
    made = counts.tokens + counts.truncated_tokens
    added = markers * counts.documents
    rows: list[Sequence[object]] = [
        ("Read from the corpus", counts.records, "", ""),
        ("Kept as documents", counts.documents, made - added, ""),
        ("Added as BOS and EOS", "", added, ""),
    ]
    rows += [
        (f"Stored in {name}", each.documents, each.tokens, f"{each.tokens / made:.2%}")
        for name, each in totals(manifest).items()
    ]
    if trained := sum(each.trained_tokens or 0 for each in totals(manifest).values()):
        rows.append(("Of those, trained on", "", trained, f"{trained / made:.2%}"))
    if lost := counts.truncated_tokens:
        rows.append(
            (
                f"Truncated from {plural(counts.truncated_documents, 'document')}",
                "",
                lost,
                f"{lost / made:.2%}",
            )
        )
    rows += [
        (f"Skipped: {reason.replace('_', ' ')}", count, "", "") for reason, count in counts.skipped.items()
    ]
    return _table(("", "Records", "Tokens", "Share of tokens"), rows)


def _funnel(manifest: Manifest) -> str:
    records, tokens = manifest.counts.records, plural(manifest.counts.tokens, "token")
    stages: list[tuple[str, int | str, int]] = [("Read", "", records), *funnel(manifest)]
    stages.append((f"Stored, as {tokens}", "", manifest.counts.documents))
    return _table(("", "Dropped", "Left", "Share"), [(*each, f"{each[2] / records:.1%}") for each in stages])


def _length_chart(manifest: Manifest) -> str:
    row_length, bins = (
        manifest.settings.max_seq_len,
        [each for split in totals(manifest).values() for each in split.lengths],
    )
    if not bins:
        return "<p>This manifest does not record them.</p>"
    ends = [row_length, *(each.up_to for each in bins)]
    edges = [edge for edge in length_edges(row_length) if min(ends) <= edge <= max(ends)]
    counts = [sum(each.documents for each in bins if each.up_to == edge) for edge in edges]
    width, (top, shapes) = min(80, 860 / len(edges)), _y_axis(max(counts))
    for at, (edge, count) in enumerate(zip(edges, counts, strict=True)):
        left, height = _PLOT_LEFT + at * width, count and max(1, 140 * count / top)
        box = f'x="{left + 1:.1f}" y="{170 - height:.1f}" width="{width - 2:.1f}" height="{height:.1f}"'
        tip = f"<title>{plural(count, 'document')} of up to {edge:,} tokens</title>"
        shapes.append(f'<rect class="{"fits" if edge <= row_length else "longer"}" {box}>{tip}</rect>')
        if (at - edges.index(row_length)) % (2 + len(edges) // 30 * 2) == 0:
            shapes.append(f'<text x="{left + width:.1f}" y="188" text-anchor="middle">{edge:,}</text>')
        if edge == row_length:
            shapes.append(
                f'<path d="M{left + width:.1f} 14v158" stroke="currentColor" stroke-dasharray="4"/>'
            )
            shapes.append(f'<text x="{left + width:.1f}" y="10" text-anchor="middle">row length</text>')
    longer = [each for each in bins if each.up_to > row_length]
    share = sum(each.tokens for each in longer) / sum(each.tokens for each in bins)
    return (
        f"<p>Longer than a row: {sum(each.documents for each in longer):,} of "
        f"{plural(sum(counts), 'document')}, with {share:.1%} of the tokens.</p>"
        f'<svg viewBox="0 0 990 212" role="img" aria-label="Documents by length">{"".join(shapes)}'
        f'<text x="{_PLOT_LEFT}" y="208">length in tokens, on a log scale</text></svg>'
    )


def _y_axis(most: int) -> tuple[int, list[str]]:
    """The count at its top, and its lines and labels."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(each for each in steps if 4 * each >= most)
    top = -(-most // step) * step
    shapes = [f'<text x="{_PLOT_LEFT - 6}" y="14" text-anchor="end">documents</text>']
    for count in range(0, top + 1, step):
        y = 170 - 140 * count / top
        shapes.append(f'<path d="M{_PLOT_LEFT} {y:.1f}h860" stroke="currentColor" opacity=".2"/>')
        shapes.append(f'<text x="{_PLOT_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{count:,}</text>')
    return top, shapes


def _bytes_per_token(sample: TokenSample) -> dict[str, str]:
    if not sample.decoded_tokens:
        return {}
    ratio, basis = sample.decoded_bytes / sample.decoded_tokens, plural(sample.decoded_tokens, "token")
    return {"bytes per token": f"{ratio:.2f}, as UTF-8 text, in a sample of {basis}"}


def _largest_files(dataset: Dataset, sample: TokenSample, split: str) -> str:
    sources, shares = dataset.sources, sample.tokens_by_file / sample.tokens_by_file.sum()
    # Otherwise its few shards say nothing of the others.
    is_mixed = dataset.manifest.settings.shuffle and not dataset.manifest.partitions
    if not (sample.is_whole or is_mixed):
        largest = (-sources.records.astype(float)).argsort(kind="stable")[:_MOST_FILES]
        return _table(
            ("File", "Records read"), [(sources.files[at], sources.records.item(at)) for at in largest]
        )
    tokens = (shares * totals(dataset.manifest)[split].tokens).round()
    rows = [
        (sources.files[at], sources.records.item(at), int(tokens[at]), f"{shares[at]:.1%}")
        for at in (-shares).argsort(kind="stable")[:_MOST_FILES]
    ]
    heading = f"Tokens in {split}" if sample.is_whole else f"Tokens in {split}, estimated from a sample"
    return _table(("File", "Records read", heading, "Share"), rows)


_FUNNEL_TITLE = "<h2>From records read to tokens stored</h2>"
_MASK_LEGEND = '<p>Only <span class="trained">marked text</span> is trained on.</p>'
_FILLING = (
    *("Split", "Padding tokens", "Share of padding", "Segments"),
    *("Documents split across rows", "Of those, short enough for one row"),
)
_SIZES = (
    "Split",
    "Shards",
    "Rows per shard",
    "Smallest shard",
    "Largest shard",
    "Rows in tail.arrow",
    "Total",
)


def _filling(manifest: Manifest, name: str, split: Split) -> Sequence[object]:
    padding = (name, split.padding, f"{split.padding / (split.tokens + split.padding):.3%}")
    if split.cut_documents is None:
        return *padding, "", "", ""
    too_long = sum(each.documents for each in split.lengths if each.up_to > manifest.settings.max_seq_len)
    return *padding, split.segments, split.cut_documents, max(0, split.cut_documents - too_long)


def _sizes(name: str, split: Split) -> Sequence[object]:
    sizes = [file.size for file in split.files]
    shards, tail = sizes[: split.num_shards], split.rows - split.num_shards * split.rows_per_shard
    extremes = format_size(min(shards)), format_size(max(shards))
    return name, split.num_shards, split.rows_per_shard, *extremes, tail, format_size(sum(sizes))


def _sampled_rows(splits: dict[str, Split]) -> Iterator[tuple[str, int]]:
    """From few shards of the largest partitions, since a remote one is downloaded whole."""
    largest = sorted(splits, key=lambda folder: -splits[folder].rows)[:_SAMPLED_SHARDS]
    for folder in largest:
        split, count = splits[folder], _SAMPLED_SHARDS // len(largest)
        shards = {split.num_shards * number // count for number in range(count)}
        rows = {split.rows_per_shard * number // _ROWS_PER_SHARD for number in range(_ROWS_PER_SHARD)}
        indices = {split.rows - 1, *(shard * split.rows_per_shard + row for shard in shards for row in rows)}
        yield from ((folder, index) for index in sorted(indices))


def _row(row: Row) -> str:
    widths = [(f"c{at % _COLOURS}", each.length) for at, each in enumerate(row.segments)]
    strip = "".join(
        f'<i class="{kind}" style="flex:{size}"></i>' for kind, size in [*widths, ("padding", row.padding)]
    )
    hidden = len(row.segments[_MOST_SEGMENTS:])
    return "\n".join(
        [
            f"<h3>Row {row.row:,} <small>in {_text(row.shard)}: {plural(len(row.segments), 'segment')}, "
            f"{plural(row.padding, 'token')} of padding</small></h3>",
            f'<div class="strip">{strip}</div>',
            *(_segment(each, at % _COLOURS) for at, each in enumerate(row.segments[:_MOST_SEGMENTS])),
            f"<p>and {plural(hidden, 'more segment')}</p>" if hidden else "",
        ]
    )


def _segment(segment: Segment, colour: int) -> str:
    spans = []
    for span in segment.spans[:_MOST_SPANS]:
        text = _text(span.text[:_MOST_CHARACTERS])
        if rest := len(span.text[_MOST_CHARACTERS:]):
            text += f"<small> … {plural(rest, 'more character')} </small>"
        text = text if span.special_id is None else f"<mark>{text}</mark>"
        spans.append(f'<span class="trained">{text}</span>' if span.is_trained else text)
    if segment.spans[_MOST_SPANS:]:
        spans.append("<small> …</small>")
    # A browser drops a line feed that directly follows <pre>.
    body = f"<small>{_text(segment.heading())}</small><pre>\n{''.join(spans)}</pre>"
    return f'<div class="segment c{colour}">{body}</div>'
