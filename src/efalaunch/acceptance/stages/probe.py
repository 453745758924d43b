"""The node checks, and whether a node is fit to be loaded."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from efalaunch.acceptance import provenance, vitals
from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import NodeStage
from efalaunch.checks import confined
from efalaunch.checks.check import contradicted
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.predictions import PREDICTIONS
from efalaunch.checks.probe import NODE_CHECKS, PROBE_TIMEOUT, STARTING_WAIT, probe_script
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.nccl.sizing import COLD_SECONDS
from efalaunch.util.text import name_list

_SECONDS = 10.0


class Probe(NodeStage):
    """Reads each node as soon as it answers, and prepares it for jobs."""

    name = "probe"
    always = True
    needs_gpus = False
    finding_ids = (
        *(id for check in NODE_CHECKS for id in check.rules),
        *("check-unknown", "check-contradicted", "same-host", "cannot-test", "gpus-busy"),
        confined.NOT_MADE,
    )

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return _SECONDS

    def longest(self, plan: Plan) -> float:
        return PROBE_TIMEOUT + STARTING_WAIT + COLD_SECONDS

    def run(self, session: Session, node: str) -> None:
        if not _probe(session, node):
            return
        machine = provenance.machine_of(session.facts(node))
        if machine and session.roster.is_duplicate(node, machine):
            return
        if obstacle := _obstacle(session, node):
            session.roster.exclude(node, replace(obstacle, nodes=(node,)))
        elif not session.stopping:
            session.prepare(node)

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        working = run.proven(at_speed=True)
        entries = run.evidence.nodes
        # Nodes are compared with those of their own type. One that has left is nobody's peer.
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name in run.facts:
            if not entries[name].causes:
                groups[run.type_of(name)].append(name)
        judge = confined.judge_nodes if run.evidence.confined else judge_nodes
        for names in groups.values():
            facts = {name: run.facts[name] for name in names}
            whole = [name for name in names if facts[name].complete] or names
            check = partial(judge, facts, run.hardware[names[0]], working)
            found = run.checked(self.name, names, frozenset(working), check)
            for finding in share_blame(found, whole):
                (node,) = finding.nodes
                reason = entries[node].excluded
                if finding.id in PREDICTIONS and not finding.blames and node in working:
                    yield contradicted(finding)
                elif not (finding.id == "gpu-in-use" and reason and reason.id == "gpus-busy"):
                    yield _after_replacement(run, finding)
        yield from _other_types(run, groups)
        yield from _returned_hosts(run)
        if run.evidence.confined:
            yield confined.never_made(["DCGM's diagnostics"] * (run.evidence.level == "deep"))

    def lacking(self, run: Run) -> set[str]:
        return set(run.present) - run.facts.keys()


def _probe(session: Session, node: str) -> bool:
    """sshd answers before the GPUs are up, and a new volume is slow on each first read."""
    end = time.monotonic() + STARTING_WAIT
    script = confined.probe_script() if session.plan.confined else probe_script()
    while session.read(node, "probe", script, PROBE_TIMEOUT):
        starting = session.facts(node).still_starting(session.hardware(node))
        if not starting or time.monotonic() > end or session.stopping:
            return True
    return False


def _obstacle(session: Session, node: str) -> Finding | None:
    facts, hardware = session.facts(node), session.hardware(node)
    if hardware and not hardware.gpus:
        return _untested("no-nvidia-gpu", "NCCL needs NVIDIA GPUs, and was not tested.", "")
    if lacks := session.launcher.lacks(facts.toolchain):
        if not facts.complete:
            return vitals.garbled(node, "Its probe did not arrive whole.")
        summary = f"NCCL was not tested, since the probe did not find {name_list(lacks)}."
        remedy = "The Base Deep Learning AMI on a GPU type has all that the tests need."
        if session.plan.confined:
            remedy = "A container gets nvidia-smi if NVIDIA_DRIVER_CAPABILITIES includes utility."
        return _untested("cannot-test", summary, remedy)
    if facts.busy != () and not session.plan.options.force:
        summary = f"The GPUs {'are' if facts.busy else 'may be'} in use, so they were not loaded."
        remedy = "Wait for that work to end, or pass --force to test beside it."
        return replace(_untested("gpus-busy", summary, remedy), evidence=facts.busy or ())
    return None


def _untested(id: str, summary: str, remedy: str) -> Finding:
    return Finding(
        id=id, severity="warning", summary=summary, remedy=remedy, action="retest", unproven=True
    )


def _after_replacement(run: Run, finding: Finding) -> Finding:
    """A new node that differs just as the old one did shows that it is the others that drifted."""
    if not (finding.id == "version-drift" and finding.blames):
        return finding
    for old in run.evidence.nodes.values():
        if old.replaced_by in finding.nodes and any(
            (cause.id, cause.summary) == (finding.id, finding.summary) for cause in old.causes
        ):
            remedy = (
                f"It replaced {old.name}, which differed in the same way, so a new node from the "
                "image has this version and it is the others that changed. Turn off unattended "
                "upgrades, and start every node from the same image."
            )
            return replace(finding, blames=False, action="fix", remedy=remedy)
    return finding


def _other_types(run: Run, groups: dict[str | None, list[str]]) -> Iterator[Finding]:
    counts = name_list(f"{len(names)} x {kind or 'unknown'}" for kind, names in groups.items())
    for kind, names in groups.items():
        if kind == run.expected_type:
            continue
        summary = f"The instance types differ: there are {counts}."
        if run.expected_type not in groups:
            summary = f"The nodes say that they are {kind}, not {run.expected_type}."
        yield Finding(
            id="type-mismatch",
            severity="warning",
            summary=summary,
            remedy="Test each instance type on its own, with the right --type or none.",
            nodes=tuple(names),
            action="retest",
            unproven=True,
        )


def _returned_hosts(run: Run) -> Iterator[Finding]:
    """EC2 can hand back the host of a node that was terminated for a fault."""
    owners = {gpu.uuid: n for n in run.retired & run.facts.keys() for gpu in run.facts[n].gpus}
    for name in run.present if owners else ():
        gpus = run.facts[name].gpus if name in run.facts else ()
        if old := next((owners[gpu.uuid] for gpu in gpus if gpu.uuid in owners), None):
            yield Finding(
                id="same-host",
                severity="warning",
                summary=f"{name} has the GPUs of {old}, which was replaced: it is the same host.",
                remedy="A restart clears some faults only for a while, so watch this node.",
                nodes=(name,),
                evidence=tuple(cause.summary for cause in run.evidence.nodes[old].causes),
            )
