"""The commands that look into a dataset. Each imports what it needs when it runs, so that help is instant."""

import dataclasses
import enum
import importlib.util
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmill.pipelines.cli.flags import make_config
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.schemas.errors import ConfigError, DatasetError
from shardmill.schemas.manifest import ELEMENTS, MANIFEST_FILE
from shardmill.schemas.quantities import format_size, plural

if TYPE_CHECKING:
    from shardmill.pipelines.audit.dataset import Dataset

commands = typer.Typer()

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A built dataset: a path or a URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SplitName = Annotated[str, typer.Option(metavar="NAME", help="train or validation.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]

_TRACED_CHARACTERS = 300
_RUN = "The loader's arguments"


def _open(folder: str) -> "Dataset":
    from shardmill.loader import open_folder
    from shardmill.pipelines.audit.dataset import Dataset

    return Dataset(open_folder(folder))


def _print(as_json: bool, values: dict[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(values, indent=2) if as_json else "\n".join(map(one_line, lines)))


@commands.command()
def verify(
    folder: Folder,
    corpus: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATASET", help="With --source: the corpus, if it has moved."),
    ] = None,
    source: Annotated[
        bool,
        typer.Option(
            "--source", help="Also tokenize a sample of the corpus again. This runs the build's transforms."
        ),
    ] = False,
    config: Annotated[
        str | None, typer.Option(metavar="FILE.yaml", help="With --source: the build's settings.")
    ] = None,
    sample: Annotated[int, typer.Option(min=1, max=10**7, help="With --source: records to compare.")] = 500,
    seed: Annotated[int, typer.Option(min=0, help="With --source: chooses the sample.")] = 0,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Files to check at once.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Check every file and count of a dataset. The exit status is 1 if anything is wrong."""
    import numpy as np

    from shardmill.pipelines.audit.verify import Problem, scan_dataset

    if (corpus or config) and not source:
        raise ConfigError("verify takes one DIR; a corpus or --config goes with --source")
    if source and not all(map(importlib.util.find_spec, ("transformers", "isal"))):
        raise ConfigError("--source needs the reference tokenizer; install shardmill with its [build] extra")
    try:
        dataset = _open(folder)
    except DatasetError as error:
        _print(
            as_json,
            {"ok": False, "problems": [Problem(MANIFEST_FILE, str(error))._asdict()]},
            str(error).splitlines(),
        )
        raise typer.Exit(1) from None
    files, drawn = dataset.manifest.files(), None
    if source:
        from shardmill.pipelines.audit.against_source import Sample, corpus_settings

        if dataset.manifest.source.kind == ELEMENTS:
            raise ConfigError(
                f"{dataset.location} was built from a PCollection, which --source cannot read again"
            )
        as_built = corpus_settings(dataset)
        if not (as_built or corpus or config):
            raise ConfigError(
                f"{dataset.location} has no build.json to say where its corpus is; name that after DIR"
            )
        drawn = Sample(dataset, make_config(corpus or [], config, {}, [], as_built), sample, seed)
    scan = scan_dataset(dataset, workers, drawn.doc_ids if drawn else np.empty(0, np.uint64))
    problems = scan.problems or (list(drawn.compare(scan.segments)) if drawn else [])

    size, compared = sum(file.size for file in files), drawn.compared if drawn else 0
    verdict = f"has {plural(len(problems), 'problem')}" if problems else "is whole"
    sampled = f", and {plural(compared, 'record')} against the source" if compared else ""
    ending = (
        f"{dataset.location} {verdict}. Checked {plural(len(files), 'file')}, {format_size(size)}{sampled}."
    )
    values = {"ok": not problems, "files": len(files), "bytes": size, "compared_records": compared}
    _print(
        as_json,
        values | {"problems": [each._asdict() for each in problems]},
        [*(each.message for each in problems), ending],
    )
    raise typer.Exit(bool(problems))


@commands.command()
def inspect(
    folder: Folder,
    row: Annotated[
        int | None, typer.Option(metavar="N", help="Show this stored row, from 0, as text.")
    ] = None,
    split: SplitName = "train",
    dropped: Annotated[
        bool, typer.Option("--dropped", help="Show some dropped documents beside their causes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a dataset at a glance, one row with its boundaries, or what was dropped."""
    from shardmill.pipelines.audit.decode import Decoder, loss_mask_of, row_lines
    from shardmill.pipelines.audit.overview import count_lines, facts, overview

    dataset = _open(folder)
    dataset.split(split)
    if dropped:
        from shardmill.pipelines.audit.dropped import example_lines, read_examples

        if row is not None:
            raise ConfigError("--dropped shows no row; leave out --row")
        examples = read_examples(dataset)
        values = {
            "skipped": dataset.manifest.counts.skipped,
            "examples": list(map(dataclasses.asdict, examples)),
        }
        _print(as_json, values, example_lines(dataset.manifest, examples, shutil.get_terminal_size().columns))
        return
    if row is None:
        lines = [
            *(f"{name}: {fact}" for name, fact in facts(dataset.manifest, dataset.marker_tokens).items()),
            *count_lines(dataset.manifest),
        ]
        _print(
            as_json,
            overview(dataset.manifest, dataset.marker_tokens),
            [dataset.location, *(f"  {line}" for line in lines)],
        )
        return
    decoded, (_, shard, place) = Decoder(dataset).row(split, row), dataset.row(split, row)
    values = dataclasses.asdict(decoded) | {"input_ids": shard.input_ids[place].tolist()}
    if mask := loss_mask_of(shard, place):
        values["loss_mask"] = mask
    _print(as_json, values, [f"Row {row:,} of {split}, in {decoded.shard}", *row_lines(decoded)])


def _argument(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=2**62, metavar="N", help=help, rich_help_panel=_RUN)


@commands.command()
def trace(
    folders: Annotated[list[str], typer.Argument(metavar="DIR", help="The dataset, or each of a mixture's.")],
    step: Annotated[
        int,
        typer.Option(
            min=-(2**40),
            max=2**40,
            metavar="N",
            help="Batches since the start or the state, from 0. -1 is the last before the state.",
        ),
    ],
    state: Annotated[str | None, typer.Option(metavar="FILE.json", help="A loader's state_dict().")] = None,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only this rank's batch.")] = None,
    batch_size: Annotated[
        int | None, _argument("Of one rank. By default, the one that a state's run began with.")
    ] = None,
    world_size: Annotated[int | None, _argument("Data-parallel ranks.")] = None,
    num_workers: Annotated[int | None, _argument("Of one rank.", 0)] = None,
    seed: Annotated[int | None, _argument("The loader's, not the build's.", 0)] = None,
    lanes: Annotated[int | None, _argument("If they were pinned.")] = None,
    buffer_size: Annotated[int | None, _argument("If it was set.")] = None,
    seq_len: Annotated[int | None, _argument("If it was set. --batch-size then counts short rows.")] = None,
    shuffle: Annotated[bool | None, typer.Option(rich_help_panel=_RUN)] = None,
    drop_last: Annotated[bool | None, typer.Option(rich_help_panel=_RUN)] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", rich_help_panel=_RUN)] = None,
    weight: Annotated[
        list[float] | None, typer.Option(help="One for each DIR of a mixture.", rich_help_panel=_RUN)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the rows, documents, files and records of a training step."""
    from shardmill.pipelines.audit.decode import row_lines
    from shardmill.pipelines.audit.trace import Run, trace_documents

    order_arguments = (seed, lanes, buffer_size, shuffle, drop_last, weight or [])
    run = Run(split, batch_size, world_size, num_workers, *order_arguments, seq_len)
    found = trace_documents(folders, state, run, step, rank)
    epoch = "" if found.epoch is None else f", in epoch {found.epoch}"
    ranks = plural(found.world_size, "rank")
    order = f"{plural(found.lanes, 'lane')}, drop_last={found.drop_last}"
    lines = [f"Step {step:,}{epoch}: batches of {found.batch_size:,} on {ranks}; {order}"]
    for each in found.rows:
        stored = f"row {each.row.row:,}, in {each.dataset}/{each.row.shard}"
        lines.append(f"Rank {each.rank}, batch row {each.place}: {stored}")
        lines += row_lines(each.row, _TRACED_CHARACTERS)
    values = dataclasses.asdict(found)
    values["rows"] = [each | each["row"] for each in values["rows"]]
    _print(as_json, values, lines)


@commands.command()
def report(
    folder: Folder,
    out: Annotated[str, typer.Option(metavar="FILE.html", help="Where to write the page.")] = "report.html",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page: where every token went, lengths, padding, cuts, shards and sample rows."""
    from shardmill.pipelines.audit.overview import overview
    from shardmill.pipelines.audit.report import MARK, report_page

    path, dataset = Path(os.path.expanduser(out)), _open(folder)
    if "://" in out:
        raise ConfigError("--out must be a local file")
    if path.is_file() and not overwrite:
        with path.open("rb") as file:
            if MARK.encode() not in file.read(200):
                raise ConfigError(
                    f"{path} exists, and is no report; pass --overwrite, or choose another --out"
                )
    page = report_page(dataset)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8")
    _print(
        as_json,
        {"report": os.fspath(path)} | overview(dataset.manifest, dataset.marker_tokens),
        [f"Wrote {path}"],
    )


class Format(enum.StrEnum):
    MEGATRON = "megatron"


@commands.command()
def export(
    folder: Folder,
    out: Annotated[str, typer.Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.MEGATRON,
    split: SplitName = "train",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a concat dataset's whole documents in another format, with no tokenizing."""
    from shardmill.pipelines.audit.megatron import export_megatron

    done = export_megatron(_open(folder), split, out, overwrite)
    counts = f"{plural(done['documents'], 'document')}, {plural(done['tokens'], 'token')}"
    _print(as_json, done, [f"Wrote {done['bin']} and {done['idx']}: {counts}, as {done['dtype']}"])
