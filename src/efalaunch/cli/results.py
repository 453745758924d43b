"""Print how a run ended."""

import sys
from typing import TYPE_CHECKING

from efalaunch.cli.ending import report_bug
from efalaunch.cli.output import Output, findings_text
from efalaunch.cli.streams import abandon_stdout, console, say
from efalaunch.errors import ExitCode, UsageError
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import AwsOptions
from efalaunch.util.text import plural, printable

if TYPE_CHECKING:
    from efalaunch.api.results import Result


def show_result(output: Output, result: "Result") -> int:
    """Print the verdict, and return its exit code."""
    from efalaunch.report.terminal import ending

    if output.wants_json:
        output.emit(result.to_json(), str)
    elif result.record:
        screen = console()
        # The ending has room for three commands, and a Slurm run has one for each bad node.
        # A cluster's commands are choices, `down` among them, and must not be pasted together.
        steps, choices = result.record.next_steps, result.record.cluster is not None
        if len(steps) > 3 and not choices:
            print(printable("\n".join(steps)), end="\n\n")
        screen.print(ending(result.record, result.folder, screen.width), soft_wrap=True)
        for step in steps[3:] if choices else ():
            print(f"  or:   {printable(step)}")
    elif result.problems:
        console().print(findings_text(result.problems), soft_wrap=True)
    return result.exit_code


def show_launch(output: Output, result: "Result", aws: AwsOptions) -> int:
    """Print how `up` or `accept` ended, and name what still runs even if the printing fails.

    Such a failure turns exit code 0 into 3. It never gives 2, which says that nothing was launched.
    """
    cluster, shown = result.cluster, False
    try:
        show_result(output, result)
        if cluster and not (result.record or output.wants_json):
            print(_unverified_text(cluster, aws))
        sys.stdout.flush()
        shown = True
    except UsageError as error:
        say(f"Error: {error.message}\n{error.remedy}")
    except OSError as error:
        abandon_stdout()
        say(f"Error: cannot write the output: {error.strerror}.")
    except Exception as error:
        report_bug(error)
    finally:
        if not shown and result.folder:
            say(f"The verdict is {result.verdict}; the reports are in {result.folder}.")
        # A query can leave this out, and the ending shows only the first few findings.
        if result.record or output.wants_json or not shown:
            for finding in result.record.findings if result.record else result.problems:
                if finding.id == "deadline-unconfirmed":
                    say(f"Warning: {finding.summary} {finding.remedy}")
        # Whoever reads a pipe may drop what it says.
        if cluster and (output.wants_json or not shown or not sys.stdout.isatty()):
            say(f"{_running(cluster)}; `{aws.command('down', cluster.name)}` ends it.")
    return result.exit_code or (ExitCode.OK if shown else ExitCode.INCONCLUSIVE)


def _running(cluster: Cluster) -> str:
    nodes = plural(len(cluster.nodes), "node")
    if cluster.market == "capacity-block":
        return f"Cluster {cluster.name} is running in its prepaid Capacity Block, with {nodes}"
    price = "" if cluster.hourly_usd is None else f" at ${cluster.hourly_usd:,.2f} an hour"
    return f"Cluster {cluster.name} is running and billing{price}, with {nodes}"


def _unverified_text(cluster: Cluster, aws: AwsOptions) -> str:
    return (
        f"{_running(cluster)}. It has not been verified.\n"
        f"Next:   {aws.command('verify', cluster.name)}\n"
        f"  or:   {aws.command('down', cluster.name)}"
    )
