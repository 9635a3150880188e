"""Partitions as a tree, in which each folder has the sums of those below it."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from shardmill.pipelines.curation.partition_names import folders_of
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.quantities import plural

Sizes = Mapping[str, Sequence[int]]
"""By partition: its documents, its tokens, and any further counts."""
HEADER = ("Partition", "Documents", "Tokens", "Share", "Documents in validation")


def sizes_of(manifest: Manifest) -> Sizes:
    has_validation, sizes = any("validation" in each.splits for each in manifest.partitions.values()), {}
    for name, partition in manifest.partitions.items():
        splits, validation = partition.splits.values(), partition.splits.get("validation")
        sizes[name] = [sum(each.documents for each in splits), sum(each.tokens for each in splits)]
        if has_validation:
            sizes[name].append(validation.documents if validation else 0)
    return sizes


def tree_rows(sizes: Sizes, most_rows: int | None = None) -> list[list[str]]:
    """With their header. If they are too many, the deepest folders are left out, or else the last."""
    sums: dict[str, list[int]] = {}
    for name, counts in sizes.items():
        for folder in folders_of(name):
            sums[folder] = list(map(sum, zip(sums.get(folder, [0] * len(counts)), counts, strict=True)))
    folders = sorted(sums, key=lambda folder: folder.split("/"))
    while most_rows and len(folders) > most_rows and (depth := max(each.count("/") for each in folders)):
        folders = [folder for folder in folders if folder.count("/") < depth]
    rows, total = [], max(1, sum(counts[1] for counts in sizes.values()))
    for folder in folders[:most_rows]:
        (*above, name), (documents, tokens, *others) = folder.split("/"), sums[folder]
        label = "  " * len(above) + (name if folder in sizes else f"{name}/")
        rows.append(
            [label, f"{documents:,}", f"{tokens:,}", f"{tokens / total:.2%}", *(f"{n:,}" for n in others)]
        )
    return [list(HEADER[: len(rows[0])]), *rows]


def tree_lines(sizes: Sizes, most_rows: int | None = None) -> list[str]:
    rows = tree_rows(sizes, most_rows)
    hidden = len(sizes) - sum(not label.endswith("/") for label, *_ in rows[1:])
    return [
        f"{plural(len(sizes), 'partition')}{f', of which {hidden:,} are not shown' if hidden else ''}:",
        *aligned(rows),
    ]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Labels to the left, and figures to the right."""
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", label + " " * (first - cell_len(label)), *map(str.rjust, cells, widths)])
        for label, *cells in rows
    ]
