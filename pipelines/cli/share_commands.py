"""The commands that hand a dataset on: to the Hub, or to trainers with formats of their own."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from shardmill.pipelines.cli.arguments import AsJson, Folder, Overwrite, open_dataset, print_result
from shardmill.pipelines.cli.help import PlainHelp
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import format_size, plural

commands = typer.Typer()


@commands.command(
    cls=PlainHelp,
    epilog="shardmill export out/sft --format datasets --out data/sft\n"
    "shardmill export out/web --format nanogpt --out data/web/train",
)
def export(
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA", help="A built dataset. For --format datasets also several, or a recipe."
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="For datasets a folder. Otherwise the start of PATH.bin and PATH.idx."
        ),
    ],
    format: Annotated[
        str, typer.Option(metavar="CHOICE", help="megatron, nanogpt, llmc or datasets.")
    ] = "megatron",
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="train or validation. By default train, or for datasets both."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a dataset for TRL and the like, Megatron, nanoGPT or llm.c."""
    from shardmill.pipelines.audit.flat import export_llmc, export_nanogpt
    from shardmill.pipelines.audit.hf_datasets import export_datasets
    from shardmill.pipelines.audit.megatron import export_megatron

    if format.lower() == "datasets":
        done = export_datasets(data, split, out, overwrite)
        print_result(as_json, done, _datasets_lines(done))
        return
    exporters = {"megatron": export_megatron, "nanogpt": export_nanogpt, "llmc": export_llmc}
    if not (exporter := exporters.get(format.lower().replace("llm.c", "llmc"))):
        raise typer.BadParameter(f"choose from {', '.join(exporters)}, datasets", param_hint="--format")
    if len(data) > 1 or data[0].lower().endswith((".yaml", ".yml")):
        raise ConfigError(
            "only --format datasets takes a mixture; to merge datasets, `shardmill build` them into one"
        )
    done = exporter(open_dataset(data[0]), split or "train", out, overwrite)
    files = done["files"]
    names = " and ".join(files) if len(files) < 3 else f"{len(files):,} files, {files[0]} to {files[-1]}"
    counts = f"{plural(done['documents'], 'document')}, {plural(done['tokens'], 'token')}"
    print_result(as_json, done, [f"Wrote {names}: {counts}, as {done['dtype']}"])


def _datasets_lines(done: dict[str, Any]) -> Iterator[str]:
    yield f"Wrote {done['out']}, which `load_from_disk` and `load_dataset` open."
    for name, counts in done["splits"].items():
        yield f"  {name}: {plural(counts['documents'], 'document')}, {plural(counts['tokens'], 'token')}"
    yield f"  The longest document has {plural(done['longest'], 'token')}."
    yield f"  TRL cuts at 1,024 unless you pass SFTConfig(max_length={done['longest']}), or max_length=None."
    if done["stop_ids"]:
        yield f"  Answers end at the ids {done['stop_ids']}, so the model has to stop at those."


@commands.command(cls=PlainHelp, epilog="shardmill upload out/web my-lab/web-gpt2")
def upload(
    folder: Folder,
    name: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The dataset's name on the Hub.")],
    public: Annotated[
        bool, typer.Option("--public", help="Let anybody read it. Without this it is private.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another dataset or card that has this name.")
    ] = False,
    allow_benchmark_text: Annotated[
        bool,
        typer.Option("--allow-benchmark-text", help="Send a dataset whose dropped/ quotes its benchmarks."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Verify a dataset, and upload it to the Hugging Face Hub.

    After an interruption, the same command sends only what is missing.
    """
    from shardmill.pipelines.audit.upload import upload_dataset

    def tell(message: str) -> None:
        print(one_line(message), file=sys.stderr)

    dataset = open_dataset(folder)
    try:
        done = upload_dataset(dataset, name, public, overwrite, tell, allow_benchmark_text)
    except KeyboardInterrupt:
        tell("Stopped. The same command goes on from what was uploaded.")
        raise typer.Exit(130) from None
    sent = f"Uploaded {plural(done['uploaded_files'], 'file')}, {format_size(done['uploaded_bytes'])}."
    url = f"{done['url']}@{done['commit']}"
    lines = [
        sent if done["uploaded_files"] else "Everything was there already.",
        f"{name} is {'public' if public else 'private'}. Load it with:",
        f"    ShardLoader({url!r}, batch_size=8)",
    ]
    print_result(as_json, done, lines)
