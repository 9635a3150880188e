"""The `shardmill` command. Commands import what they need when they run, so that help is instant."""

import dataclasses
import gc
import importlib.metadata
import importlib.util
import inspect
import io
import json
import os
import signal
import sys
import time
import warnings
from typing import Annotated, Any, NoReturn

import typer

from shardmill.pipelines.cli import audit_commands, share_commands
from shardmill.pipelines.cli.flags import MAIN_PANEL, config_options, make_config
from shardmill.pipelines.cli.help import PlainHelp
from shardmill.pipelines.runtime.terminal import printable
from shardmill.schemas.errors import BuildError, ShardmillError
from shardmill.schemas.presets import list_presets

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)

_EXAMPLES = """\
shardmill build demo --out out/demo
shardmill build fineweb-edu --max-tokens 1B --out out/edu
shardmill build ./crawl --where 'score >= 3' --dedup near --out out/web
shardmill build chats.jsonl --chat --tokenizer ./my-model --out out/sft"""


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shardmill {importlib.metadata.version('shardmill')}")
        raise typer.Exit


@app.callback(epilog="Start with: shardmill build demo --out out/demo")
def shardmill(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn text corpora into equal-sized, tokenized Arrow shards."""


def build(
    context: typer.Context,
    datasets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DATASET",
            help="A preset, a Hub dataset id, demo, or files, folders, globs and URLs.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Settings in YAML. Flags override it.", rich_help_panel=MAIN_PANEL),
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel=MAIN_PANEL)
    ] = False,
    **options: Any,
) -> None:
    """Tokenize, shuffle and pack a corpus into shards.

    Options after a lone `--` are passed to Beam.
    """
    settings = make_config(datasets or [], config, options, context.obj)
    if not all(map(importlib.util.find_spec, ("apache_beam", "datasets", "gigatoken", "transformers"))):
        raise BuildError(
            "building needs more than the base install; install shardmill with its [build] extra"
        )
    if settings.runner == "DirectRunner":
        # Beam imports its connectors to Google's services if it can. They take seconds, and we use none.
        sys.modules.setdefault("apache_beam.io.gcp.bigquery", None)  # type: ignore[arg-type]
    from shardmill.pipelines.build import build_shards
    from shardmill.pipelines.cli.summary import summary_json, summary_text

    try:
        result = build_shards(settings, progress=True)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(summary_json(result) if json else printable(summary_text(result)))


_context, _datasets, *_own, _ = inspect.signature(build).parameters.values()
_own = [each.replace(kind=each.KEYWORD_ONLY) for each in _own]
build.__signature__ = inspect.Signature([_context, _datasets, *config_options(), *_own])  # type: ignore[attr-defined]
app.command(cls=PlainHelp, epilog=_EXAMPLES)(build)


@app.command(cls=PlainHelp)
def presets(json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False) -> None:
    """List the public corpora that have a short name."""
    print(_presets_json() if json else _presets_table())


def _presets_table() -> str:
    rows = [("PRESET", "SIZE", "VALIDATION", "DATASET", "CONTENT")] + [
        (
            preset.preset_name,
            f"~{preset.size / 1e9:,.0f} GB" if preset.size else "-",
            preset.validation_split or "-",
            preset.dataset_name,
            preset.description,
        )
        for preset in list_presets()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _presets_json() -> str:
    return json.dumps([dataclasses.asdict(preset) for preset in list_presets()], indent=2)


app.add_typer(audit_commands.commands)
app.add_typer(share_commands.commands)


def _stop(number: int, frame: object) -> NoReturn:
    impatient_from = time.monotonic() + _CLEANING_SECONDS

    # A second signal at once would break off the cleaning up. A later one means that it hangs.
    def leave(number: int, frame: object) -> None:
        if time.monotonic() > impatient_from:
            os._exit(130)

    for each in _STOP_SIGNALS:
        signal.signal(each, leave)
    raise KeyboardInterrupt


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANING_SECONDS = 3


def main() -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    gc.set_threshold(100_000)  # Importing Beam makes many objects and no garbage.
    warnings.formatwarning = lambda message, *_, **__: printable(f"warning: {message}\n")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # A name that the locale lacks must not fail a build.
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    try:
        app(words[:cut], prog_name="shardmill", obj=words[cut + 1 :])
    except (ShardmillError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    finally:
        gc.freeze()  # Or the interpreter looks through them all once more as it exits.
