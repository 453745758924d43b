"""`efalaunch accept`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import efalaunch
from efalaunch.cli.arguments import DryRun, Yes
from efalaunch.cli.output import Output
from efalaunch.cli.preview import asking_to_launch, show_preview
from efalaunch.cli.prompts import ask_before_removing, on_terminal
from efalaunch.cli.results import show_launch
from efalaunch.cli.tuning import tune_for_tests
from efalaunch.model.options import (
    AccessOptions,
    AwsOptions,
    KeepOptions,
    LaunchOptions,
    VerifyOptions,
)

if TYPE_CHECKING:
    from efalaunch.api.keeping import Decision, Question


def accept(
    launch: LaunchOptions,
    keeping: KeepOptions,
    tests: VerifyOptions,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    replace: Annotated[int, typer.Option(metavar="N", help="Replace up to N bad nodes.")] = 0,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> int:
    """Launch a cluster, test it, report, and remove it.

    Example:
      efalaunch accept --type p5.48xlarge --count 64 --replace 4 --keep
      efalaunch accept --capacity-reservation cr-0123 --keep --min-good 60 --hold 2h
    """
    given: dict[str, Any] = {"replace": replace, **vars(keeping), "access": access, "aws": aws}
    tune_for_tests()
    with output.progress() as progress:
        if dry_run:
            preview = efalaunch.preview(launch, tests, accepting=True, progress=progress, **given)
            return show_preview(output, progress, preview)

        def ask(question: "Question") -> "Decision":
            with progress.paused():
                return ask_before_removing(question)

        result = efalaunch.accept(
            launch,
            tests,
            progress=progress,
            approve=asking_to_launch(progress, yes),
            ask=ask if on_terminal() and not yes else None,
            **given,
        )
    return show_launch(output, result, aws)
