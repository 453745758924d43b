"""`efalaunch allow`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.output import Output
from efalaunch.cli.streams import say
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.util.text import name_list, plural

if TYPE_CHECKING:
    from efalaunch.api.allow import Allowed


def _typed_only(
    ctx: typer.Context, parameter: typer.CallbackParam, value: list[Path] | None
) -> list[Path] | None:
    """Keys in the settings are for launches, and a plain `allow` must need no login."""
    source = ctx.get_parameter_source(parameter.name or "")
    return value if source and source.name == "COMMANDLINE" else []


def allow(
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    name: ClusterName = None,
    authorize_key: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Also add this public key on every node; repeatable.",
            callback=_typed_only,
        ),
    ] = None,
) -> int:
    """Let SSH in to a cluster from your present address, or with another person's key.

    Whatever it admits already stays admitted.

    Example:
      efalaunch allow train
      efalaunch allow train --authorize-key alice.pub --ssh-cidr 198.51.100.0/24
    """
    with output.progress() as progress:
        done = efalaunch.allow(
            name, authorize_key=authorize_key or (), access=access, aws=aws, progress=progress
        )
    output.emit(done.to_json(), lambda: _summary(done))
    for node, reason in done.failed.items():
        say(f"{node}: {reason}")
    if done.failed:
        say(f"The keys did not reach {name_list(done.failed, 12)}. It is safe to run this again.")
    return done.exit_code


def _summary(done: "Allowed") -> str:
    def admits(new: bool, what: str) -> str:
        return f"{done.cluster} {'now' if new else 'already'} admits {what}.\n"

    keys = f"{plural(len(done.keys), 'key')} on {plural(len(done.nodes), 'node')}"
    address = admits(done.added, f"SSH from {done.cidr}") if done.cidr else ""
    return address + (admits(done.keys_added, keys) if done.nodes else "")
