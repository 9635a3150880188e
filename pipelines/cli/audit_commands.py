"""The commands that look into a dataset. Each imports what it needs when it runs, so that help is instant."""

import dataclasses
import importlib.util
import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from shardmill.pipelines.cli.arguments import (
    AsJson,
    Folder,
    Overwrite,
    SplitName,
    number,
    open_dataset,
    print_result,
)
from shardmill.pipelines.cli.flags import make_config
from shardmill.pipelines.cli.help import PlainHelp
from shardmill.schemas.errors import ConfigError, DatasetError
from shardmill.schemas.manifest import ELEMENTS, MANIFEST_FILE
from shardmill.schemas.quantities import format_size, plural

commands = typer.Typer()

_TRACED_CHARACTERS = 300
_RUN = "The loader's arguments, as the training run had them"


@commands.command(cls=PlainHelp, epilog="shardmill plan mix.yaml\nshardmill plan out/jan out/feb")
def plan(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA", help="A recipe's YAML file, or built datasets.")
    ],
    max_tokens: Annotated[
        str | None,
        typer.Option(metavar="N", help="The run's length, such as 100B, in place of the recipe's."),
    ] = None,
    state: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A loader's state_dict() as JSON, from which the run resumes."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how much of each source a loader would deliver.

    It reads only manifests. The exit status is 1 if the recipe exceeds its max_repeats.
    """
    from shardmill.loader import plan_recipe
    from shardmill.pipelines.audit.plan import plan_lines, plan_values
    from shardmill.pipelines.audit.trace import read_state

    found = plan_recipe(
        data if len(data) > 1 else data[0], read_state(state) if state else None, max_tokens=max_tokens
    )
    print_result(as_json, plan_values(found), plan_lines(found))
    if found.refusal:
        raise ConfigError(found.refusal)


@commands.command(cls=PlainHelp, epilog="shardmill verify out/web\nshardmill verify out/web --source")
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
        str | None, typer.Option(metavar="FILE", help="With --source: the build's settings, in YAML.")
    ] = None,
    sample: Annotated[int, number("With --source: how many records to compare.", 1, 10**7)] = 500,
    seed: Annotated[int, number("With --source: another seed draws another sample.", 0)] = 0,
    workers: Annotated[int, number("Files to check at once.", 1, 256)] = 8,
    as_json: AsJson = False,
) -> None:
    """Check every file and count of a dataset.

    The exit status is 1 if anything is wrong.
    """
    import numpy as np

    from shardmill.pipelines.audit.verify import Problem, scan_dataset

    if (corpus or config) and not source:
        raise ConfigError("verify takes one DIR; a corpus or --config goes with --source")
    if source and not all(map(importlib.util.find_spec, ("transformers", "isal"))):
        raise ConfigError("--source needs the reference tokenizer; install shardmill with its [build] extra")
    try:
        dataset = open_dataset(folder)
    except DatasetError as error:
        print_result(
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
    print_result(
        as_json,
        values | {"problems": [each._asdict() for each in problems]},
        [*(each.message for each in problems), ending],
    )
    raise typer.Exit(bool(problems))


@commands.command(cls=PlainHelp, epilog="shardmill inspect out/web\nshardmill inspect out/web --row 0")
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
    """Show a dataset's summary, a row, or what was dropped."""
    from shardmill.pipelines.audit.decode import Decoder, row_lines
    from shardmill.pipelines.audit.overview import count_lines, facts, overview

    dataset = open_dataset(folder)
    if split != "train":
        dataset.splits_named(split)
    if dropped:
        from shardmill.pipelines.audit.dropped import example_lines, read_examples

        if row is not None:
            raise ConfigError("--dropped shows no row; leave out --row")
        examples = read_examples(dataset)
        values = {
            "skipped": dataset.manifest.counts.skipped,
            "examples": list(map(dataclasses.asdict, examples)),
        }
        print_result(
            as_json, values, example_lines(dataset.manifest, examples, shutil.get_terminal_size().columns)
        )
        return
    if row is None:
        lines = [
            *(f"{name}: {fact}" for name, fact in facts(dataset.manifest, dataset.marker_tokens).items()),
            *count_lines(dataset.manifest),
        ]
        print_result(
            as_json,
            overview(dataset.manifest, dataset.marker_tokens),
            [dataset.location, *(f"  {line}" for line in lines)],
        )
        return
    decoded, (_, shard, place) = Decoder(dataset).row(split, row), dataset.row(split, row)
    stored = shard.row(place)
    values = dataclasses.asdict(decoded) | {
        name: stored[name].tolist() for name in ("input_ids", *shard.flags)
    }
    print_result(as_json, values, [f"Row {row:,} of {split}, in {decoded.shard}", *row_lines(decoded)])


def _argument(help: str, least: int = 1) -> Any:
    return number(help, least, rich_help_panel=_RUN)


def _switch(name: str, help: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=help, rich_help_panel=_RUN)


@commands.command(
    cls=PlainHelp,
    epilog="shardmill trace out/web --step 51234 --batch-size 8 --world-size 16\n"
    "shardmill trace out/web out/code --state state.json --world-size 16 --step -234",
)
def trace(
    folders: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA", help="The dataset, each dataset of a mixture, or a recipe's YAML file."
        ),
    ],
    step: Annotated[
        int,
        number(
            "The step, counted from 0. With --state, 0 is the next step and -1 the previous one.",
            -(2**40),
            2**40,
        ),
    ],
    state: Annotated[
        str | None, typer.Option(metavar="FILE", help="A loader's state_dict(), saved as JSON.")
    ] = None,
    rank: Annotated[int | None, number("Show only this rank's batch.", 0)] = None,
    batch_size: Annotated[
        int | None, _argument("Rows per rank. With --state, by default what the run began with.")
    ] = None,
    world_size: Annotated[int | None, _argument("The number of data-parallel ranks.")] = None,
    num_workers: Annotated[int | None, _argument("Worker processes per rank.", 0)] = None,
    seed: Annotated[int | None, _argument("The loader's seed, not the build's.", 0)] = None,
    lanes: Annotated[int | None, _argument("Only if the run set lanes.")] = None,
    buffer_size: Annotated[int | None, _argument("Only if the run set buffer_size.")] = None,
    seq_len: Annotated[
        int | None, _argument("Only if the run set seq_len. --batch-size then counts the short rows.")
    ] = None,
    shuffle: Annotated[bool | None, _switch("shuffle", "On by default.")] = None,
    drop_last: Annotated[bool | None, _switch("drop-last", "Only if the run set drop_last.")] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="train or validation.", rich_help_panel=_RUN)
    ] = None,
    weight: Annotated[
        list[float] | None,
        typer.Option(
            metavar="W", help="A mixture's weights: one for each DIR, in order.", rich_help_panel=_RUN
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a training step's rows, and where they came from."""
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
    print_result(as_json, values, lines)


@commands.command(cls=PlainHelp, epilog="shardmill report out/web --out web.html")
def report(
    folder: Folder,
    out: Annotated[str, typer.Option(metavar="FILE", help="Where to write the page.")] = "report.html",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write an HTML page with a dataset's counts and samples."""
    from shardmill.pipelines.audit.overview import overview
    from shardmill.pipelines.audit.report import MARK, report_page

    path, dataset = Path(os.path.expanduser(out)), open_dataset(folder)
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
    print_result(
        as_json,
        {"report": os.fspath(path)} | overview(dataset.manifest, dataset.marker_tokens),
        [f"Wrote {path}"],
    )
