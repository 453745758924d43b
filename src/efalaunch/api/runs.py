"""What `up`, `verify` and `accept` have in common: a run folder, and the tests that fill it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from efalaunch.acceptance.campaign import Campaign
from efalaunch.acceptance.disproof import would_have_found
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.reports import Reporter
from efalaunch.acceptance.stages import STAGES
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.acceptance.store.journal import Journal
from efalaunch.acceptance.verdict.judgement import Judgement
from efalaunch.acceptance.verdict.record import record_of
from efalaunch.acceptance.verdict.waivers import parse_waivers
from efalaunch.backends.backend import Backend
from efalaunch.containers.reference import parse_reference
from efalaunch.errors import EfalaunchError
from efalaunch.model.options import AwsOptions, Level, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.record import RunRecord
from efalaunch.nccl.launches import check_environment
from efalaunch.nccl.thresholds import read_thresholds
from efalaunch.report.folder import create_run_folder, load_record, release_run_folder
from efalaunch.util.secrets import hide_values


@dataclass(frozen=True)
class Setup:
    """A run whose options have been checked, and on which nothing has been spent."""

    plan: Plan
    evidence: Evidence
    baseline: RunRecord | None


def set_up(options: VerifyOptions, default: Level) -> Setup:
    """Check the options for the tests, and read the files that they name."""
    require(
        not (options.soak and options.level == "quick"),
        "--soak repeats pair rounds, which --level quick leaves out.",
        "Use --level standard or deep.",
    )
    if options.container is not None:
        parse_reference(options.container)
    check_environment(options.environment)
    hide_values(options.environment)
    level = options.level or ("standard" if options.soak else default)
    evidence = Evidence(
        level,
        thresholds=read_thresholds(options.thresholds),
        strict=options.strict,
        waived=parse_waivers(options.waive),
    )
    baseline = load_record(options.baseline) if options.baseline else None
    return Setup(Plan(level, options), evidence, baseline)


def check_baseline(setup: Setup) -> None:
    """Refuse a baseline that is already known not to fit."""
    baseline, evidence = setup.baseline, setup.evidence
    if baseline is None:
        return
    require(
        (baseline.endpoint is None) == (evidence.endpoint is None),
        "Only one of this run and its baseline is on real AWS, so they cannot be compared.",
        "Give a baseline from the same kind of account.",
    )
    ours = evidence.hardware.instance_type if evidence.hardware else None
    require(
        ours is None or baseline.instance_type in (None, ours),
        f"This run is on {ours} and the baseline was on {baseline.instance_type}.",
        "Give a baseline from the same instance type.",
    )


@contextmanager
def run_folder(setup: Setup, label: str, progress: Progress) -> Iterator[Reporter]:
    """A run that is cut short keeps what it had, or frees the folder if that is nothing."""
    journal = Journal(create_run_folder(setup.plan.options.out, label), setup.evidence, progress)
    reporter = Reporter(journal, setup.baseline)
    try:
        yield reporter
    except BaseException as error:
        if not setup.evidence.nodes:
            release_run_folder(journal.folder)
        else:
            with suppress(EfalaunchError):
                journal.end_phase()
                reporter.write()
                error.add_note(f"What the run had found is in {journal.folder}.")
        raise


def run_tests(
    plan: Plan, backend: Backend, reporter: Reporter, *, disposable: bool = False
) -> Campaign:
    """Test the nodes. The caller clears the campaign, unless this raises.

    `disposable` nodes are terminated after an interrupt, which must not wait for their clearing.
    """
    evidence = reporter.journal.evidence
    evidence.context |= backend.context()
    evidence.advisories += backend.advisories()
    evidence.confined = backend.confined
    campaign = Campaign(replace(plan, confined=backend.confined), backend, reporter)
    try:
        campaign.run()
    except BaseException as error:
        campaign.session.stop()
        if not (disposable and isinstance(error, KeyboardInterrupt)):
            campaign.clear()
        raise
    return campaign


def finish(
    reporter: Reporter, backend: Backend, aws: AwsOptions | None = None, *, launched: bool = True
) -> RunRecord:
    """Write the final record, with the commands to run next.

    Only a run that `launched` the cluster suggests removing it: others may be in use.
    """
    journal, evidence = reporter.journal, reporter.journal.evidence
    journal.end_phase()
    judgement = Judgement(evidence, journal.raw)
    bad = [name for name in evidence.nodes if name in judgement.bad]
    running = evidence.cluster_state in (None, "running")
    causes = {name: judgement.against(name)[0] for name in bad}
    steps = backend.commands_for(causes) if causes and running else []
    if evidence.cluster and evidence.cluster_state in ("running", "leftovers"):
        command = (aws or AwsOptions()).command
        troubled = any(f.severity == "error" or f.unproven for f in judgement.findings)
        if running and not troubled:
            steps.append(command("ssh", evidence.cluster))
        if running and troubled and evidence.level == "quick":
            steps.append(command("verify", evidence.cluster, "--level", "standard"))
        if launched:
            steps.append(command("down", evidence.cluster))
    if bad or judgement.run.retired or any(f.id == "bad-path" for f in judgement.findings):
        steps.append(f"efalaunch report {shlex.quote(str(journal.folder))} --support-bundle")
    steps += [step for stage in STAGES for step in stage.next_steps(judgement.run)]
    if running and evidence.cluster:
        looked_for = partial(would_have_found, evidence)
        evidence.advisories += backend.keep_verdicts(record_of(judgement), looked_for)
    evidence.next_steps = steps
    return reporter.write(judgement)
