"""`efalaunch up`."""

from typing import Annotated, Any

import typer

import efalaunch
from efalaunch.cli.arguments import DryRun, Yes
from efalaunch.cli.output import Output
from efalaunch.cli.preview import asking_to_launch, show_preview
from efalaunch.cli.results import show_launch
from efalaunch.cli.tuning import tune_for_tests
from efalaunch.model.options import AccessOptions, AwsOptions, LaunchOptions, VerifyOptions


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
    given: dict[str, Any] = {"verify": verify, "access": access, "aws": aws}
    tune_for_tests()
    with output.progress() as progress:
        if dry_run:
            preview = efalaunch.preview(launch, tests, progress=progress, **given)
            return show_preview(output, progress, preview)
        approve = asking_to_launch(progress, yes)
        result = efalaunch.up(launch, tests, progress=progress, approve=approve, **given)
    return show_launch(output, result, aws)
