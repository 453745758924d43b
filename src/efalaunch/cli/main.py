"""The `efalaunch` command."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from efalaunch.cli import commands, infra
from efalaunch.cli.declare import Command, declare
from efalaunch.cli.streams import protect_streams
from efalaunch.cli.tuning import tune
from efalaunch.model.version import __version__

#: The commands that help lists first. The others follow by name.
_FIRST = ("accept", "up", "verify", "report", "diagnose", "ls", "status", "down", "ssh", "exec")


def _find_commands() -> dict[str, Command]:
    found: dict[str, Command] = {}
    for module in pkgutil.iter_modules(commands.__path__):
        function = getattr(import_module(f"{commands.__name__}.{module.name}"), module.name)
        found[module.name.replace("_", "-")] = function
    return {name: found[name] for name in (*_FIRST, *sorted(found))}


COMMANDS: dict[str, Command] = {
    **_find_commands(),
    "infra deploy": infra.deploy,
    "infra status": infra.status,
    "infra destroy": infra.destroy,
}

INFRA_HELP = """The long-lived network, security group, IAM and placement groups.

\b
Example:
  efalaunch infra deploy --region us-east-2
"""


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"efalaunch {__version__}")
        raise typer.Exit


def _root(
    region: Annotated[str | None, typer.Option(hidden=True)] = None,
    profile: Annotated[str | None, typer.Option(hidden=True)] = None,
    query: Annotated[str | None, typer.Option(hidden=True)] = None,
    config: Annotated[Path | None, typer.Option(hidden=True)] = None,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", hidden=True)] = False,
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Launch EFA GPU clusters on AWS, prove that they work, and leave nothing billing.

    \b
    Example, free in the simulator:
      efalaunch-sim -- efalaunch accept --type p5.48xlarge --count 2
    """


def build_app() -> typer.Typer:
    """Every command. Help is plain text, which spares importing rich to show it."""
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    stack = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=INFRA_HELP)
    app.add_typer(stack, name="infra")
    for name, function in COMMANDS.items():
        declare(stack if name.startswith("infra ") else app, name.split()[-1], function)
    return app


def main() -> None:
    """Run the command line."""
    tune()
    protect_streams()
    build_app()(prog_name="efalaunch")
