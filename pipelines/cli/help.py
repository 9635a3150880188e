"""The layout of --help. typer's own shows Python's types, and leaves the text a narrow column."""

import textwrap
from typing import Any

from typer.core import TyperCommand


class PlainHelp(TyperCommand):
    """Options stand under their `rich_help_panel`, and the epilog's lines are left whole, to be copied."""

    def format_options(self, context: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.params:
            each: Any = parameter
            is_option = each.param_type_name == "option"
            names = ", ".join([*each.opts, *each.secondary_opts]) if is_option else ""
            has_default = (
                each.show_default and each.default is not None and not getattr(each, "is_flag", False)
            )
            text = f"{each.help} Default: {each.default}." if has_default else each.help
            title = each.rich_help_panel or ("Options" if is_option else "Arguments")
            sections.setdefault(title, []).append((f"{names} {each.metavar or ''}".strip(), text))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=22)

    def format_epilog(self, context: Any, formatter: Any) -> None:
        if self.epilog:
            formatter.write(f"\nExamples:\n{textwrap.indent(self.epilog, '  ')}\n")
