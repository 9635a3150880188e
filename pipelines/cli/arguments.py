"""What the commands that read a dataset have in common."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmill.pipelines.runtime.terminal import one_line

if TYPE_CHECKING:
    from shardmill.pipelines.audit.dataset import Dataset

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A built dataset: a path or a URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SplitName = Annotated[str, typer.Option(metavar="NAME", help="train or validation.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]


def number(help: str, least: int, most: int = 2**62, **options: Any) -> Any:
    """An option for a whole number. typer's own bounds would clutter the help."""

    def check(value: int | None) -> int | None:
        if value is not None and not least <= value <= most:
            raise typer.BadParameter(f"it must be at least {least:,}" if value < least else "it is too large")
        return value

    return typer.Option(metavar="N", help=help, callback=check, **options)


def open_dataset(folder: str) -> "Dataset":
    from shardmill.loader import open_folder
    from shardmill.pipelines.audit.dataset import Dataset

    return Dataset(open_folder(folder))


def print_result(as_json: bool, values: dict[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(values, indent=2) if as_json else "\n".join(map(one_line, lines)))
