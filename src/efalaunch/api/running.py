"""What `up`, `verify` and `accept` have in common: a run folder, and the tests that fill it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from efalaunch.acceptance.bench import Bench
from efalaunch.acceptance.campaign import Campaign, Replacer
from efalaunch.acceptance.estimate import longest_seconds
from efalaunch.acceptance.evidence import Evidence
from efalaunch.acceptance.journal import Journal
from efalaunch.errors import EfalaunchError
from efalaunch.jobs.runner import Runner
from efalaunch.model.cluster import Node
from efalaunch.model.options import AwsOptions, Level, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.record import RunRecord
from efalaunch.nccl.launches import check_environment
from efalaunch.nccl.thresholds import read_thresholds
from efalaunch.report.folder import create_run_folder, release_run_folder


def new_evidence(options: VerifyOptions, default: Level) -> Evidence:
    """Check the options for the tests, before anything has been spent on them."""
    require(
        not (options.soak and options.level == "quick"),
        "--soak repeats pair rounds, which --level quick leaves out.",
        "Use --level standard or deep.",
    )
    check_environment(options.environment)
    level = options.level or ("standard" if options.soak else default)
    return Evidence(level, thresholds=read_thresholds(options.thresholds), strict=options.strict)


@contextmanager
def journal_for(
    evidence: Evidence, options: VerifyOptions, label: str, progress: Progress
) -> Iterator[Journal]:
    """A run folder. A run that is cut short keeps what it had, or frees it if that is nothing."""
    journal = Journal(create_run_folder(options.out, label), evidence, progress)
    try:
        yield journal
    except BaseException as error:
        if not evidence.nodes:
            release_run_folder(journal.folder)
        else:
            with suppress(EfalaunchError):
                journal.close()
                error.add_note(f"What the run had found is in {journal.folder}.")
        raise


def run_tests(
    runner: Runner,
    journal: Journal,
    options: VerifyOptions,
    nodes: Sequence[Node],
    *,
    replacer: Replacer | None = None,
    doomed: bool = False,
) -> Bench:
    """Test the nodes. The caller clears the bench, unless this raises.

    `doomed` nodes are terminated after an interrupt, which must not wait for their clearing.
    """
    bench = Bench(runner, journal, options, longest_seconds(journal.evidence.level, options))
    try:
        Campaign(bench, replacer).run(nodes)
    except BaseException as error:
        bench.stop()
        if not (doomed and isinstance(error, KeyboardInterrupt)):
            clear(bench)
        raise
    return bench


def clear(bench: Bench) -> None:
    """Leave the nodes as they were found, even if interrupted in doing so."""
    bench.journal.phase("Cleaning up on the nodes")
    try:
        bench.clear(list(bench.runner.touched))
    except KeyboardInterrupt:
        bench.clear(list(bench.runner.touched))
        raise


def finish(
    journal: Journal,
    aws: AwsOptions | None = None,
    first: Sequence[str] = (),
    *,
    launched: bool = True,
) -> RunRecord:
    """Write the final record, with the commands to run next.

    Only a run that `launched` the cluster suggests removing it: others may be in use.
    """
    evidence = journal.evidence
    judgement = journal.judge()
    troubled = any(f.severity == "error" or f.unproven for f in judgement.findings)
    steps = list(first)
    if evidence.cluster_state in ("running", "leftovers"):
        on = shlex.join([evidence.cluster or "", *account_flags(aws or AwsOptions())])
        if evidence.cluster_state == "running" and not troubled:
            steps.append(f"efalaunch ssh {on}")
        if evidence.cluster_state == "running" and troubled and evidence.level == "quick":
            steps.append(f"efalaunch verify {on} --level standard")
        if launched:
            steps.append(f"efalaunch down {on}")
    if judgement.bad or judgement.replaced or judgement.blame.paths:
        steps.append(f"efalaunch report {shlex.quote(str(journal.folder))} --support-bundle")
    evidence.next_steps = steps
    return journal.close()


def account_flags(aws: AwsOptions) -> list[str]:
    """The flags with which a later command finds the same cluster."""
    return [word for key, value in vars(aws).items() if value for word in (f"--{key}", value)]


def with_python(options: VerifyOptions, python: str) -> VerifyOptions:
    """The options, with this interpreter unless they name one."""
    return options if options.python else replace(options, python=python)
