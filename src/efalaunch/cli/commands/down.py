"""`efalaunch down`."""

import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName, Yes
from efalaunch.cli.clusters import counted
from efalaunch.cli.output import Output
from efalaunch.cli.prompts import confirm, on_terminal
from efalaunch.cli.streams import say
from efalaunch.model.options import (
    AwsOptions,
    require,
)
from efalaunch.util.text import name_list

if TYPE_CHECKING:
    from efalaunch.api.down import Downed
    from efalaunch.cluster.lifecycle.listing import Entry


def down(
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    all: Annotated[bool, typer.Option("--all", help="Every cluster of this owner.")] = False,
    yes: Yes = False,
) -> int:
    """Terminate a cluster and remove everything made for it. Safe to repeat.

    Example: efalaunch down train --yes
    """
    require(
        not all or yes or on_terminal(),
        "There is no terminal on which to confirm --all.",
        "Add --yes.",
    )
    with output.progress() as progress:

        def approve(chosen: Sequence["Entry"]) -> None:
            with progress.paused():
                confirm(f"Remove {name_list(map(_described, chosen), 10)} for good?", yes)

        result = efalaunch.down(name, all=all, aws=aws, progress=progress, approve=approve)
    output.emit(result.to_json(), lambda: _down_text(result, name) + _others_text(result.others))
    if result.still_running:
        say(_running_text(result, name or "", aws))
    return result.exit_code


def _running_text(result: "Downed", name: str, aws: AwsOptions) -> str:
    """After a name that matched nothing, which must not read as all clear."""
    running = {cluster.name: cluster for cluster in result.still_running}
    meant = difflib.get_close_matches(name, running, 1)
    listed = name_list(
        (
            each if running[each].owner == result.owner else f"{each} ({running[each].owner})"
            for each in sorted(running, key=lambda each: (each not in meant, each))
        ),
        10,
    )
    text = f"Warning: {listed} {'is' if len(running) == 1 else 'are'} still running."
    if meant and running[meant[0]].owner == result.owner:
        text += f" Did you mean `{aws.command('down', meant[0])}`?"
    return text


def _described(entry: "Entry") -> str:
    if entry.cluster is None:
        return f"the leftovers of {entry.name}"
    return f"{entry.name} ({len(entry.cluster.nodes)} x {entry.cluster.instance_type})"


def _down_text(result: "Downed", name: str | None) -> str:
    names, removal = result.clusters, result.removal
    if not names:
        wanted = f"cluster named {name}" if name else "cluster"
        return f"Nothing to remove: {result.owner} has no {wanted} in {result.region}."
    removed = counted([item.kind for item in removal.removed]) or "nothing"
    lines = [f"{name_list(names, 10)}: removed {removed}."]
    if removal.left:
        lines += ["Could not remove:", *(f"  {item}" for item in removal.left)]
        lines.append("Run this command again once that is put right.")
    return "\n".join(lines)


def _others_text(others: Sequence["Entry"]) -> str:
    if not others:
        return ""
    listed = name_list(f"{entry.name} ({entry.owner})" for entry in others)
    return f"\nLeft alone, as other owners': {listed}. --owner acts as one of them."
