"""Every GPU computes, and is compared with the cluster's others."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

from efalaunch.acceptance.merging import blamed_by
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import NodeStage
from efalaunch.acceptance.store.raw import RawFiles
from efalaunch.compute.judge import FINDING_IDS, Assessment
from efalaunch.compute.output import Measurement, ending_line, parse_output
from efalaunch.compute.program import OTHER_SECONDS, compute_script, settings_for
from efalaunch.compute.subject import Subject
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import GpuFigures
from efalaunch.util.durations import format_duration

_FIRST, _RETEST = "compute", "compute-retest"

_assessments: WeakKeyDictionary[Run, Assessment] = WeakKeyDictionary()


class Compute(NodeStage):
    """A pass does not need it: where it cannot run, that is a warning."""

    name = "compute"
    finding_ids = FINDING_IDS

    def applies(self, plan: Plan) -> bool:
        return plan.thorough or plan.options.burn is not None

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return OTHER_SECONDS + settings_for(plan.options.burn).seconds

    def longest(self, plan: Plan) -> float:
        burn = plan.options.burn
        return settings_for(burn).timeout + settings_for(burn, retest=True).timeout

    def run(self, session: Session, node: str) -> None:
        if (burn := session.plan.options.burn) and session.roster.number(node) == 0:
            session.journal.note(f"Every GPU now computes for {format_duration(burn)}.")
        _test(session, _FIRST, node)

    def retest(self, session: Session, nodes: Sequence[str]) -> bool:
        """New nodes can make an earlier one stand out, so this looks beyond `nodes`."""
        run = session.so_far()
        due = _assess(run).to_retest() - session.roster.blamed
        again = [node for node in run.present if node in due and session.is_ready(node)]
        session.each("Retesting GPUs that stood out", partial(_test, session, _RETEST), again)
        return bool(again)

    def judge(self, run: Run, earlier: Sequence[Finding]) -> list[Finding]:
        """A node with a known fault needs no word on why the test did not run there."""
        faulty = blamed_by(earlier) | run.lost
        return [
            finding
            for finding in _assess(run).findings()
            if not (finding.id == "compute-not-run" and faulty.issuperset(finding.nodes))
        ]

    def lacking(self, run: Run) -> set[str]:
        """Only a file that has left the run folder is a gap, since it may have held a fault."""
        return {n for kind in (_FIRST, _RETEST) for n, text in run.texts(kind).items() if not text}


def figures_of(run: Run, node: str) -> tuple[GpuFigures, ...]:
    """What a report shows of a node's GPUs."""
    return _assess(run).figures(node)


def _test(session: Session, kind: str, node: str) -> None:
    facts = session.facts(node)
    settings = settings_for(session.plan.options.burn, retest=kind == _RETEST)
    script = compute_script(facts.gpus, settings, facts.toolchain.python)
    outcome = session.run_script(node, kind, script, settings.timeout, loads_gpus=True)
    if session.stopping or not session.roster[node].answers:
        return
    text = outcome.output
    if outcome.ending == "deadline":
        text += ending_line(f"it hung, and was ended after {format_duration(settings.timeout)}")
    elif outcome.ending == "lost":
        text += ending_line(f"its output was lost: {outcome.detail}")
    elif outcome.exit_code:
        said = (text + outcome.errors).strip().rpartition("\n")[2][-200:]
        quote = f": {said}" if said and not said.endswith("}") else ""
        text += ending_line(f"it exited with {outcome.exit_code}{quote}")
    session.keep(node, kind, text)
    if not any(test.error for test in _measured(session.journal.raw, node, kind).values()):
        # The watch then counts even for a node that is blamed before any other job loads it.
        session.roster.activity(node).loaded = True


def _assess(run: Run) -> Assessment:
    """Comparing thousands of GPUs is slow, so it is repeated only for new evidence."""
    if run not in _assessments:
        evidence = (
            *(tuple(run.texts(kind).items()) for kind in (_FIRST, _RETEST)),
            *((node, run.type_of(node), run.raw.text(node, "probe")) for node in run.facts),
        )
        _assessments[run] = run.raw.remember(
            ("every GPU",), evidence, lambda: Assessment(_subjects(run))
        )
    return _assessments[run]


def _subjects(run: Run) -> list[Subject]:
    firsts, retests = _measurements(run, _FIRST), _measurements(run, _RETEST)
    return [
        Subject(
            node=node,
            gpu=gpu,
            first=firsts[node][gpu.index],
            retest=retests[node][gpu.index] if node in retests else None,
            instance_type=run.type_of(node),
            driver=run.facts[node].versions.get("driver"),
            shared=run.facts[node].busy != (),
        )
        for node in firsts
        for gpu in run.facts[node].gpus
    ]


def _measurements(run: Run, kind: str) -> dict[str, dict[int, Measurement]]:
    nodes = (node for node in run.texts(kind) if node in run.facts and run.facts[node].gpus)
    return {node: _measured(run.raw, node, kind) for node in nodes}


def _measured(raw: RawFiles, node: str, kind: str) -> dict[int, Measurement]:
    gpus = raw.facts(node).gpus
    return raw.remember((node, kind), gpus, partial(parse_output, raw.text(node, kind), gpus))
