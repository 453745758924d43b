"""From a run's evidence to its findings. Reads the run folder, and nothing else."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from efalaunch.acceptance import suspects
from efalaunch.acceptance.blame import assign_blame
from efalaunch.acceptance.evidence import Evidence, NodeEntry
from efalaunch.acceptance.merging import blamed_by, merge, retire, share_blame
from efalaunch.acceptance.raw import RawFiles
from efalaunch.acceptance.results import JobResult, read_job
from efalaunch.checks.catalog.dcgm import judge_dcgm
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.load import judge_load
from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.nccl.catalog import QUICK
from efalaunch.util.text import name_list

_STILL_SLOW = (
    "The pair rounds found no node at fault. --soak looks for one that is slow only at times; "
    "--thresholds sets your own floors."
)
#: Remedies for a run that has already done what `--level standard` adds.
_AFTER_PAIRS = {
    "bandwidth-low": _STILL_SLOW,
    "bandwidth-marginal": _STILL_SLOW,
    "wrong-results": "Do not train on these nodes. --soak repeats the search for the one at fault.",
}


def hardware_of(evidence: Evidence, raw: RawFiles) -> Hardware | None:
    """What the run was told to expect, or else the type that most nodes report."""
    if evidence.hardware:
        return evidence.hardware
    reported = Counter(
        raw.facts(node.name).instance_type
        for node in evidence.nodes.values()
        if "probe" in node.outputs
    )
    return next((KNOWN_HARDWARE[t] for t, _ in reported.most_common() if t in KNOWN_HARDWARE), None)


class Judgement:
    """The findings of a run so far, and the steps on the way to them that the next phase needs."""

    def __init__(self, evidence: Evidence, raw: RawFiles) -> None:
        self.evidence, self.raw = evidence, raw
        self.hardware = hardware_of(evidence, raw)
        thresholds = evidence.thresholds
        self.results = [read_job(job, raw, self.hardware, thresholds) for job in evidence.jobs]
        self.replaced = {name for name, node in evidence.nodes.items() if node.replaced_by}
        self.lost = {name for name, node in evidence.nodes.items() if node.unreachable}
        benched = {name for name, node in evidence.nodes.items() if node.benched}
        self.slow_alone = suspects.slow_alone(self.results, thresholds)

        found = [*self._about_nodes(), *evidence.notes]
        #: Nodes whose failures in pairs need no other explanation.
        self.excused = blamed_by(found) | self.lost | benched
        topology = {name: node.topology for name, node in evidence.nodes.items()}
        self.meetings = suspects.meetings_of(self.results, topology, thresholds)
        self.blame = assign_blame(self.meetings, self.excused)
        # Where all the nodes share a known fault, that is why no pair of them passes.
        shared = {node for f in found if f.severity == "error" for node in f.nodes}
        told = self.blame
        if shared.issuperset(told.unresolved):
            told = replace(told, unresolved=())
        found += suspects.pair_findings(told, self.meetings, thresholds, self.excused)
        self.bad = blamed_by(found) - self.replaced

        whole = [result for result in self.results if result.scope == "cluster"]
        last = max((result.job.round for result in whole), default=0)
        #: The whole-cluster jobs that the verdict is about.
        self.final = [
            r for r in whole if r.job.round == last and self.replaced.isdisjoint(r.job.nodes)
        ]
        self.proven = self._proven()
        found += self._about_jobs(self.bad | self.replaced | self.lost | benched)
        found = retire(found, self.replaced)
        found += self._gaps(found)
        if evidence.strict:
            found = [replace(f, severity="error") if f.severity == "warning" else f for f in found]
        self.findings = worst_first(merge(found))

    def _with(self, kind: str) -> dict[str, str]:
        names = [name for name, node in self.evidence.nodes.items() if kind in node.outputs]
        return {name: self.raw.text(name, kind) for name in names}

    def _about_nodes(self) -> Iterator[Finding]:
        """Each kind of evidence is shared, or not, among the nodes that gave that kind."""
        nodes = self.evidence.nodes.values()
        facts = {n.name: self.raw.facts(n.name) for n in nodes if "probe" in n.outputs}
        whole = [name for name in facts if facts[name].complete] or facts
        spared = {n.name for n in nodes if n.benched and n.benched.id == "gpus-busy"}
        probed = share_blame(judge_nodes(facts, self.hardware), whole) if facts else ()
        yield from (f for f in probed if f.id != "gpu-in-use" or not spared.issuperset(f.nodes))
        told = {(f.id, name) for f in probed if f.id == "no-nvidia-gpu" for name in f.nodes}
        benched = (n.benched for n in nodes if n.benched and (n.benched.id, n.name) not in told)
        yield from share_blame(benched, facts)
        died, slurm = self._died(), "slurm_partition" in self.evidence.context
        yield from (_unreachable(n, n.name in died, slurm) for n in nodes if n.unreachable)

        faults = [fault for result in self.results for fault in result.faults]
        yield from share_blame(faults, self._on_a_network())
        alone = {result.job.nodes[0] for result in self.results if result.scope == "node"}
        yield from share_blame(suspects.node_test_findings(self.results, self.slow_alone), alone)

        if after := self._with("after"):
            crossed = {
                node
                for result in self.results
                if result.split and result.measured.busbw is not None
                for node in result.job.nodes
            }
            watched = {name: facts[name] for name in after if name in facts}
            under_load = judge_load(watched, after, self.hardware, crossed)
            yield from share_blame(under_load, crossed & after.keys() or after)
        if dcgm := self._with("dcgm"):
            yield from share_blame(judge_dcgm(dcgm), dcgm)

    def _on_a_network(self) -> set[str]:
        """The nodes whose logs could show a fault in NCCL's network.

        One that was out of the tests before they crossed nodes does not show that the rest differ.
        """
        logs = [(r, node, log) for r in self.results for node, log in r.logs.items()]
        telling = [(r, node) for r, node, log in logs if log.transport != "unknown"]
        crossing = {node for result, node in telling if result.scope != "node"}
        return crossing or {node for _, node in telling} or {node for _, node, _ in logs}

    def _died(self) -> set[str]:
        """Nodes that fell silent in a test. If all did, it is likelier that we lost the network."""
        nodes = self.evidence.nodes
        if nodes.keys() <= self.lost | self.replaced:
            return set()
        troubled = {node for result in self.results if result.broke for node in result.job.nodes}
        troubled |= {
            node for job in self.evidence.jobs if job.ending == "lost" for node in job.nodes
        }
        return {name for name in troubled & self.lost if not nodes[name].cut_off}

    def _about_jobs(self, culprits: set[str]) -> Iterator[Finding]:
        """A job with a known culprit in it says nothing about its other nodes."""
        for result in self.results:
            if not culprits.isdisjoint(result.job.nodes):
                continue
            yield from result.symptoms
            finding = result.measured.finding
            if finding is None or result.scope == "node" or self._explained(result):
                continue
            if self.evidence.level != "quick":
                finding = replace(finding, remedy=_AFTER_PAIRS.get(finding.id, finding.remedy))
            yield finding

    def _explained(self, result: JobResult) -> bool:
        """Whether another finding already accounts for this job's being slow."""
        if result.measured.busbw is None:
            return False
        if result.scope == "pair":
            return result.measured.status == "slow"
        known = [{*path} for path in self.blame.paths] + [{n} for n in self.blame.unresolved]
        return bool(result.faults) or any(nodes <= set(result.job.nodes) for nodes in known)

    def _proven(self) -> set[str]:
        """Nodes that proved EFA in every one of the required whole-cluster tests."""
        proofs = [
            {node for r in self.final if r.job.name == benchmark.name for node in r.proven}
            for benchmark in QUICK
        ]
        return set.intersection(*proofs)

    def _gaps(self, found: list[Finding]) -> Iterator[Finding]:
        """The backstop against a false pass: whatever else was found, proof must be there."""
        evidence = self.evidence
        present = [name for name in evidence.nodes if name not in self.replaced]
        if not evidence.complete:
            summary = "The run stopped before its tests were done."
            yield _gap("incomplete", summary, "Run it again.", ())
            return
        if len(present) == 1:
            summary = "One node alone cannot prove EFA: none of its traffic crosses the network."
            yield _gap("single-node", summary, "Test two nodes or more.", present)
            return
        accounted = {n for f in found if f.severity == "error" or f.unproven for n in f.nodes}
        untested = [name for name in present if name not in self.proven | accounted]
        if untested or not present:
            summary = f"{name_list(untested) or 'No node'} did not finish the whole-cluster tests."
            yield _gap("not-tested", summary, "Mend the other findings and test again.", untested)
        if any(r.job.name == QUICK[0].name and not r.measured.floor for r in self.final):
            summary = "The nodes' line rate is unknown, so their bandwidth has no floor."
            remedy = f"Give --type, or a floor for {QUICK[0].name} in --thresholds."
            yield _gap("no-floor", summary, remedy, present)


def _gap(id: str, summary: str, remedy: str, nodes: list[str] | tuple[()]) -> Finding:
    return Finding(
        id=id,
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=tuple(nodes),
        action="retest",
        unproven=True,
    )


def _unreachable(node: NodeEntry, under_test: bool, slurm: bool) -> Finding:
    reason = (node.unreachable or "",)
    if under_test:
        summary = f"{node.name} stopped answering during a test that failed."
        remedy = "Read its console output, and replace it."
        return Finding(
            id="node-died",
            severity="error",
            summary=summary,
            remedy=remedy,
            nodes=(node.name,),
            evidence=reason,
            action="replace",
            blames=True,
        )
    summary = f"{node.name} could not be reached: {reason[0].rstrip('.')}."
    way = "its slurmd and `sinfo -R`" if slurm else "the route, the key and its console output"
    remedy = f"Check {way}, or replace it."
    return Finding(
        id="unreachable",
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=(node.name,),
        evidence=reason,
        action="retest",
        unproven=True,
    )
