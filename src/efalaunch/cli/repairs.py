"""The flags, the question and the ending that `replace`, `resize` and `reboot` share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from efalaunch.cli.output import Output
from efalaunch.cli.progress import Status
from efalaunch.cli.prompts import confirm
from efalaunch.cli.results import show_result
from efalaunch.cli.streams import say
from efalaunch.model.options import VerifyOptions, option
from efalaunch.util.durations import parse_duration
from efalaunch.util.text import name_list, plural, printable

if TYPE_CHECKING:
    from efalaunch.api.repairs import Repaired
    from efalaunch.cluster.lifecycle.changes import Change


def typed_only(ctx: typer.Context, parameter: typer.CallbackParam, value: Any) -> Any:
    """Ignore a variable or the config file: `force` or `count` there is meant for other work."""
    source = ctx.get_parameter_source(parameter.name or "")
    return value if source and source.name == "COMMANDLINE" else None


Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Go on even if these nodes' GPUs are in use.", callback=typed_only
    ),
]
TypedNodes = Annotated[
    list[str] | None,
    typer.Option(
        "--node",
        metavar="N",
        help="These nodes: 3, 0-7,12, a name, instance id, address or host name; repeatable.",
        callback=typed_only,
    ),
]


@dataclass(frozen=True, kw_only=True)
class RepairTests(VerifyOptions):
    """The flags of `verify`, less those that a repair's tests cannot take."""

    force: bool = False
    baseline: Path | None = None


@dataclass(frozen=True, kw_only=True)
class NewNodeOptions:
    """How hard to try for good new nodes."""

    wait: float | None = field(
        default=None, metadata=option("Wait this long for capacity.", "DURATION", parse_duration)
    )
    retries: int | None = field(
        default=None,
        metadata=option("Replace up to N new nodes that turn out bad. Default: 2 for each.", "N"),
    )


def asking(progress: Status, yes: bool) -> Callable[["Change"], None]:
    """An `approve` that asks on a terminal."""

    def approve(change: "Change") -> None:
        if question := _question(change):
            with progress.paused():
                confirm(question, yes)

    return approve


def _question(change: "Change") -> str:
    cluster, steps = change.cluster, []
    if change.seats:
        each = None if cluster.prepaid else cluster.node_hourly_usd
        price = f" at ${each * len(change.seats):,.2f} an hour" if each else ""
        steps.append(f"launch {len(change.seats)} x {cluster.instance_type}{price}")
    if change.ending:
        names = name_list((node.name for node in change.ending), 10)
        steps.append(f"terminate {names}, local disks and all")
    if change.rebooting:
        steps.append(f"reboot {name_list((node.name for node in change.rebooting), 10)}")
    return f"In {cluster.name}, {' and '.join(steps)}?" if steps else ""


def show_repair(output: Output, result: "Repaired") -> int:
    """Print the verdict and what changed, and return the exit code."""
    code = show_result(output, result)
    text = " ".join(_changes(result))
    if output.wants_json:
        say(text)
    else:
        print(printable(f"\n{text}" if result.findings else text))
    return code


def _changes(result: "Repaired") -> list[str]:
    sentences = []
    if result.replaced:
        pairs = (f"{old} by {new}" for old, new in result.replaced.items())
        done = "Replaced" if result.added or result.removed else "Already replaced:"
        sentences.append(f"{done} {name_list(pairs, 10)}.")
    for verb, names in (
        ("Added", [name for name in result.added if name not in result.replaced.values()]),
        ("Removed", [name for name in result.removed if name not in result.replaced]),
        ("Rebooted", list(result.rebooted)),
    ):
        sentences += [f"{verb} {name_list(names, 10)}."] if names else []
    if not (sentences or result.record):
        sentences.append("No node had to be launched or ended.")
    if cluster := result.cluster:
        hourly = None if cluster.prepaid else cluster.hourly_usd
        price = f", at ${hourly:,.2f} an hour" if hourly else ""
        sentences.append(f"{cluster.name} has {plural(len(cluster.nodes), 'node')}{price}.")
    if result.record and any(finding.id == "some-nodes-only" for finding in result.findings):
        tested = [node.name for node in result.record.nodes if node.status != "replaced"]
        sentences.append(f"The verdict is about {name_list(tested)} alone.")
    if result.folder and not result.record:
        sentences.append(f"The logs of what was removed are in {result.folder}.")
    return sentences
