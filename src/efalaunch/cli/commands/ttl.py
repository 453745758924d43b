"""`efalaunch ttl`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ConfiguredName, Yes
from efalaunch.cli.clusters import unconfirmed_text
from efalaunch.cli.output import Output
from efalaunch.cli.prompts import confirm
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import NO_DEADLINE, AccessOptions, AwsOptions, require
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural


def ttl(
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME] [DURATION | +DURATION | off]")
    ] = None,
    yes: Yes = False,
    configured: ConfiguredName = None,
) -> None:
    """Show, set, extend or lift the deadline at which a cluster's nodes terminate themselves.

    A duration counts from now, and with a + from the present deadline.

    Example:
      efalaunch ttl train 8h
      efalaunch ttl +30m
      efalaunch ttl train off
    """
    name, change = _split_change(words or [], configured)
    with output.progress() as progress:

        def approve(cluster: Cluster, deadline: datetime) -> None:
            nodes = f"{plural(len(cluster.nodes), 'node')} of {cluster.name}"
            with progress.paused():
                confirm(f"Terminate the {nodes}, owned by {cluster.owner}, {_when(deadline)}?", yes)

        done = efalaunch.ttl(
            name, change, access=access, aws=aws, progress=progress, approve=approve
        )
    fate = f"terminates {_when(done.deadline)}" if done.deadline else "has no deadline"
    fate += unconfirmed_text(done.cluster, done.unconfirmed, aws)
    output.emit(done.to_json(), lambda: f"{done.cluster} {fate}.")


def _split_change(words: Sequence[str], configured: str | None) -> tuple[str | None, str | None]:
    """The cluster's name and the change. A name starts with a letter."""
    require(len(words) <= 2, "ttl takes a name and one duration.", "Write it like 1h30m.")
    if len(words) == 2:
        return words[0], words[1]
    if words and words[0][:1].isalpha() and words[0].lower() not in NO_DEADLINE:
        return words[0], None
    return configured, (words[0] if words else None)


def _when(deadline: datetime) -> str:
    left = format_duration((deadline - datetime.now(UTC)).total_seconds())
    return f"at {deadline.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, in {left}"
