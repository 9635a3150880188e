"""The command that shows what a recipe gives."""

from typing import Annotated

import typer

from shardmill.pipelines.cli.arguments import AsJson, print_result
from shardmill.pipelines.cli.help import PlainHelp
from shardmill.schemas.errors import ConfigError

commands = typer.Typer()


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
