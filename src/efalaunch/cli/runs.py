"""`accept`, `up`, `verify` and `report`: the commands that end in a verdict."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import efalaunch
from efalaunch.cli.output import ClusterName, Output, Yes, findings_text
from efalaunch.cli.prompts import ask_before_removing, confirm, on_terminal
from efalaunch.cli.results import show_launch, show_result
from efalaunch.errors import ExitCode
from efalaunch.model.options import (
    AccessOptions,
    AwsOptions,
    JudgeOptions,
    KeepOptions,
    LaunchOptions,
    TargetOptions,
    VerifyOptions,
)
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from efalaunch.api.keeping import Decision, Question
    from efalaunch.api.launching import Approval
    from efalaunch.api.results import Preview
    from efalaunch.cli.progress import Status

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the request, preflight and cost; create nothing.")
]


def accept(
    launch: LaunchOptions,
    tests: VerifyOptions,
    access: AccessOptions,
    aws: AwsOptions,
    keeping: KeepOptions,
    output: Output,
    replace: Annotated[int, typer.Option(metavar="N", help="Replace up to N bad nodes.")] = 0,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> int:
    """Launch a cluster, test it, report, and remove it.

    Example: efalaunch accept --type p5.48xlarge --count 64 --replace 4 --keep
    """
    with output.progress() as progress:
        if dry_run:
            return _show_preview(
                output,
                progress,
                efalaunch.preview(
                    launch,
                    tests,
                    accepting=True,
                    replace=replace,
                    **vars(keeping),
                    access=access,
                    aws=aws,
                    progress=progress,
                ),
            )
        approve = _asking(progress, yes)

        def ask(question: "Question") -> "Decision":
            with progress.paused():
                return ask_before_removing(question)

        result = efalaunch.accept(
            launch,
            tests,
            replace=replace,
            **vars(keeping),
            access=access,
            aws=aws,
            progress=progress,
            approve=approve,
            ask=ask if on_terminal() and not yes else None,
        )
    return show_launch(output, result, aws)


def up(
    launch: LaunchOptions,
    tests: VerifyOptions,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    verify: Annotated[
        bool, typer.Option("--verify/--no-verify", help="Test it once it is up.")
    ] = True,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> int:
    """Launch a cluster, test it quickly, and leave it running.

    Example: efalaunch up --type p5.48xlarge --count 2 --name train
    """
    with output.progress() as progress:
        if dry_run:
            return _show_preview(
                output,
                progress,
                efalaunch.preview(
                    launch, tests, verify=verify, access=access, aws=aws, progress=progress
                ),
            )
        approve = _asking(progress, yes)
        result = efalaunch.up(
            launch, tests, verify=verify, access=access, aws=aws, progress=progress, approve=approve
        )
    return show_launch(output, result, aws)


def verify(
    target: TargetOptions,
    tests: VerifyOptions,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
) -> int:
    """Test a running cluster, ours or anyone's, and leave it as it was.

    Example: efalaunch verify --hosts hosts.txt --ssh-user ubuntu --level quick
    """
    with output.progress() as progress:
        result = efalaunch.verify(
            name, tests, target=target, access=access, aws=aws, progress=progress
        )
    return show_result(output, result)


def report(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run folder.")],
    judging: JudgeOptions,
    output: Output,
    baseline: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Compare with this run; a regression fails.")
    ] = None,
    support_bundle: Annotated[
        bool,
        typer.Option("--support-bundle", help="Write an archive and a ticket for AWS Support."),
    ] = False,
) -> int:
    """Judge a saved run again, and rewrite its reports.

    Example: efalaunch report runs/today --baseline runs/last-week
    """
    result = efalaunch.rejudge(run_dir, judging, baseline=baseline, support_bundle=support_bundle)
    code = show_result(output, result)
    if result.support_bundle and not output.wants_json:
        print(printable("Bundle: {}\nTicket: {}".format(*result.support_bundle)))
    return code


def _asking(progress: "Status", yes: bool) -> "Approval":
    def approve(preview: "Preview") -> None:
        with progress.paused():
            confirm(f"Launch {_what(preview)}?", yes)

    return approve


def _what(preview: "Preview") -> str:
    request, hourly = preview.request, preview.hourly_usd
    price = "an unknown price" if hourly is None else f"${hourly:,.2f} an hour"
    return f"{request['MaxCount']} x {request['InstanceType']} in {preview.region} at {price}"


def _show_preview(output: Output, progress: "Status", preview: "Preview") -> int:
    with progress.paused():
        output.emit(preview.to_json(), lambda: _preview_text(preview))
    return ExitCode.USAGE if preview.refused else ExitCode.OK


def _preview_text(preview: "Preview") -> "RenderableType":
    from collections import Counter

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
