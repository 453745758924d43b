"""The arguments and flags that several commands share."""

from collections.abc import Sequence
from typing import Annotated

import typer

from efalaunch.model.options import require


def _refuse_typed(
    ctx: typer.Context, parameter: typer.CallbackParam, value: str | None
) -> str | None:
    source = ctx.get_parameter_source(parameter.name or "")
    if source and source.name == "COMMANDLINE" and not ctx.resilient_parsing:
        raise typer.BadParameter(f"Give the name by itself, like `{ctx.command_path} NAME`.")
    return value


Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the request, preflight and cost; create nothing.")
]
#: For a parameter called `name`. When none is typed, it follows the variable and the config file.
ClusterName = Annotated[
    str | None, typer.Argument(help="The cluster. Leave it out when you have only one.")
]
#: The name in the variable or the config file, for a command that parses its own words.
ConfiguredName = Annotated[str | None, typer.Option("--name", hidden=True, callback=_refuse_typed)]
Nodes = Annotated[
    list[str] | None,
    typer.Option(
        "--node",
        metavar="N",
        help="Only these nodes: 3, 0-7,12, a name, instance id, address or host name; repeatable.",
    ),
]


def split_command(
    words: Sequence[str], argv: Sequence[str], configured: str | None
) -> tuple[str | None, list[str]]:
    """The cluster's name and the command. The parser drops `--`, so `argv` tells where it was."""
    command = list(argv[argv.index("--") + 1 :]) if "--" in argv else []
    names = words[: len(words) - len(command)]
    require(
        len(names) <= 1,
        f"Expected one cluster's name, not {' '.join(names)[:80]!r}.",
        "Put `--` before the command, like `efalaunch exec train -- nvidia-smi -L`.",
    )
    return (names[0] if names else configured), command
