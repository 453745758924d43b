"""`efalaunch report`."""

from pathlib import Path
from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.output import Output
from efalaunch.cli.results import show_result
from efalaunch.model.options import JudgeOptions
from efalaunch.util.text import printable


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
    reset: Annotated[
        bool,
        typer.Option(
            "--reset",
            help="Forget the baseline, thresholds, waivers and strictness of earlier reports.",
        ),
    ] = False,
) -> int:
    """Judge a saved run again, and rewrite its reports.

    Example: efalaunch report runs/today --baseline runs/last-week
    """
    result = efalaunch.rejudge(
        run_dir, judging, baseline=baseline, support_bundle=support_bundle, reset=reset
    )
    code = show_result(output, result)
    if result.support_bundle and not output.wants_json:
        print(printable("Bundle: {}\nTicket: {}".format(*result.support_bundle)))
    return code
