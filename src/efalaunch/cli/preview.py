"""What a launch would do: the question before it, and --dry-run."""

from collections import Counter
from typing import TYPE_CHECKING

from efalaunch.cli.output import Output, findings_text
from efalaunch.cli.progress import Status
from efalaunch.cli.prompts import confirm
from efalaunch.errors import ExitCode
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural, printable

if TYPE_CHECKING:
    from collections.abc import Callable

    from rich.console import RenderableType

    from efalaunch.api.results import Preview


def asking_to_launch(progress: Status, yes: bool) -> "Callable[[Preview], None]":
    """An `approve` function that asks on a terminal."""

    def approve(preview: "Preview") -> None:
        with progress.paused():
            confirm(f"Launch {_what(preview)}?", yes)

    return approve


def _what(preview: "Preview") -> str:
    request, hourly = preview.request, preview.hourly_usd
    price = "at an unknown price" if hourly is None else f"at ${hourly:,.2f} an hour"
    if request.get("InstanceMarketOptions", {}).get("MarketType") == "capacity-block":
        price = "in a prepaid Capacity Block"
    return f"{request['MaxCount']} x {request['InstanceType']} in {preview.region} {price}"


def show_preview(output: Output, progress: Status, preview: "Preview") -> int:
    """Print a dry run, and return its exit code."""
    with progress.paused():
        output.emit(preview.to_json(), lambda: _preview_text(preview))
    return ExitCode.USAGE if preview.refused else ExitCode.OK


def _preview_text(preview: "Preview") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    request = preview.request
    kinds = Counter(interface["InterfaceType"] for interface in request["NetworkInterfaces"])
    lines = [
        f"Would launch {_what(preview)}. Nothing was created.",
        f"Image:      {preview.image_name} ({request['ImageId']})",
        f"Zones:      {', '.join(preview.zones)}",
        f"Interfaces: {', '.join(f'{count} {kind}' for kind, count in kinds.items())} on each node",
    ]
    if preview.test_seconds is not None:
        cost = "" if preview.test_cost_usd is None else f", ${preview.test_cost_usd:,.2f}"
        time = format_duration(preview.test_seconds)
        lines.append(f"Tests:      {time}{cost} from the first SSH (modelled; boot comes on top)")
    errors = sum(finding.severity == "error" for finding in preview.preflight)
    outcome = f"refused, for {plural(errors, 'problem')}" if errors else "passed"
    lines.append(f"Preflight:  {outcome}")
    return Group(Text(printable("\n".join(lines))), findings_text(preview.preflight))
