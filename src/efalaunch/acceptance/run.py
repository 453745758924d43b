"""A run's evidence, parsed: all that a stage or the verdict may look at."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial

from efalaunch.acceptance import provenance
from efalaunch.acceptance.isolation.pairs import PairResult, PairTest, grade
from efalaunch.acceptance.merging import blamed_by
from efalaunch.acceptance.results import JobResult, as_tooling_failure, read_job
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.acceptance.store.raw import RawFiles
from efalaunch.checks.probe import NodeFacts
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.nccl.catalog import QUICK


def hardware_for(reported: str | None, expected: Hardware | None) -> Hardware | None:
    """What to hold a node to: the type that it says it is, where we know that type."""
    if reported is None or (expected and expected.instance_type == reported):
        return expected
    return KNOWN_HARDWARE.get(reported, expected)


class Run:
    """The evidence as it stands. It reads the run folder, and nothing else."""

    def __init__(self, evidence: Evidence, raw: RawFiles) -> None:
        self.evidence, self.raw = evidence, raw
        entries = evidence.nodes.values()
        #: The nodes that the verdict is about.
        self.present = [entry.name for entry in entries if not entry.retired]
        self.retired = {entry.name for entry in entries if entry.retired}
        self.lost = {entry.name for entry in entries if entry.unreachable}
        self.excluded = {entry.name for entry in entries if entry.excluded}
        self._foreign_probes = self._find_foreign_probes()
        #: What each node's own probe found.
        self.facts: dict[str, NodeFacts] = {
            entry.name: raw.facts(entry.name)
            for entry in entries
            if "probe" in entry.outputs and entry.name not in self._foreign_probes
        }
        reported = Counter(filter(None, (facts.instance_type for facts in self.facts.values())))
        usual = next((name for name, _ in reported.most_common(1)), None)
        #: What the run was told to expect, or else the type that most nodes report.
        self.expected = evidence.hardware or KNOWN_HARDWARE.get(usual or "")
        self.expected_type = self.expected.instance_type if self.expected else usual
        self.hardware = {name: self._hardware_of(name) for name in evidence.nodes}

    def _find_foreign_probes(self) -> dict[str, str]:
        found, machines = {}, defaultdict(list)
        for name, entry in self.evidence.nodes.items():
            if "probe" not in entry.outputs:
                continue
            text, facts = self.raw.text(name, "probe"), self.raw.facts(name)
            if reason := provenance.probe_is_foreign(self.evidence.run_id, entry, text, facts):
                found[name] = reason
            elif not (entry.instance_id and facts.instance_id) and not entry.retired:
                machines[provenance.machine_of(facts)].append(name)
        twins = [names for machine, names in machines.items() if machine and len(names) > 1]
        reason = "it describes the same machine as another node's"
        return found | {name: reason for names in twins for name in names}

    def _hardware_of(self, node: str) -> Hardware | None:
        reported = self.facts[node].instance_type if node in self.facts else None
        return hardware_for(reported, self.evidence.hardware if reported else self.expected)

    def type_of(self, node: str) -> str | None:
        """The instance type that a node is judged as."""
        if hardware := self.hardware[node]:
            return hardware.instance_type
        return (
            self.facts[node].instance_type if node in self.facts else None
        ) or self.expected_type

    def texts(self, kind: str) -> dict[str, str]:
        """The output of one kind of script, from each node whose own it is."""
        return {name: text for name, text, reason in self._texts(kind) if not reason}

    def _texts(self, kind: str) -> Iterator[tuple[str, str, str]]:
        for name, entry in self.evidence.nodes.items():
            if kind in entry.outputs:
                text, facts = self.raw.text(name, kind), self.facts.get(name)
                check = partial(provenance.text_is_foreign, self.evidence.run_id, name, text, facts)
                yield name, text, self.raw.remember((name, kind), "foreign", check)

    def checked(
        self, kind: str, nodes: Iterable[str], given: Hashable, check: Callable[[], list[Finding]]
    ) -> list[Finding]:
        """A check of these nodes' probes and outputs of one kind, made again only if they change.

        `given` is whatever else it depends on.
        """
        text = self.raw.text
        inputs = tuple((n, self.hardware[n], text(n, "probe"), text(n, kind)) for n in nodes)
        return self.raw.remember(("checked", kind), (inputs, given, self.evidence.confined), check)

    def misplaced(self) -> Iterator[Finding]:
        """The scripts' outputs that are not their nodes' own."""
        for name, reason in self._foreign_probes.items():
            yield provenance.misplaced([name], f"{name}'s probe.txt", reason)
        kinds = {kind for entry in self.evidence.nodes.values() for kind in entry.outputs}
        for kind in sorted(kinds - {"probe"}):
            for name, _, reason in self._texts(kind):
                if reason:
                    yield provenance.misplaced([name], f"{name}'s {kind}.txt", reason)

    @cached_property
    def results(self) -> list[JobResult]:
        """Every job on the hosts, in the order in which they ended."""
        results: list[JobResult] = []
        pair_logs: dict[str, HostEvidence] = {}
        for job in self.evidence.jobs:
            like = [] if job.logged else [pair_logs[n] for n in job.nodes if n in pair_logs]
            result = self._read(job, like)
            results.append(result)
            if result.scope == "pair":
                pair_logs |= result.logs
        # Where some job of a kind did start, one that did not points to its own nodes.
        working = {r.scope == "node" for r in results if not r.never_started}
        return [
            r
            if (r.scope == "node") in working
            else as_tooling_failure(r, self.raw.output(r.job.id))
            for r in results
        ]

    @cached_property
    def in_image(self) -> list[JobResult]:
        """Every job inside --container's image. Only that stage judges them."""
        container = self.evidence.container
        return [self._read(job, []) for job in container.jobs] if container else []

    @cached_property
    def _hostnames(self) -> dict[str, str]:
        return {name: facts.toolchain.hostname for name, facts in self.facts.items()}

    def _read(self, job: JobRecord, like: list[HostEvidence]) -> JobResult:
        read = partial(read_job, job, self.evidence, self.raw, self.hardware, self._hostnames, like)
        return self.raw.remember(job.id, (self.hardware[job.nodes[0]], len(like)), read)

    @cached_property
    def pairs(self) -> list[PairResult]:
        """The pair tests that gave an answer either way, graded."""
        tests = [
            PairTest(
                result.job.nodes[0],
                result.job.nodes[-1],
                result.job.round,
                result.measured.busbw,
                result.measured.floor.fail if result.measured.floor else None,
            )
            for result in self.results
            if result.scope == "pair" and result.measured.status != "unproven"
        ]
        topology = {name: entry.topology for name, entry in self.evidence.nodes.items()}
        return grade(tests, topology, self.evidence.thresholds.suspect_below)

    @cached_property
    def final(self) -> list[JobResult]:
        """The whole-cluster jobs that the verdict is about."""
        whole = [result for result in self.results if result.scope == "cluster"]
        last = max((result.job.round for result in whole), default=0)
        return [r for r in whole if r.job.round == last and self.retired.isdisjoint(r.job.nodes)]

    def proven(self, *, at_speed: bool = False) -> set[str]:
        """The nodes that proved EFA in every required test; `at_speed`, over its floor too."""
        results = [r for r in self.final if r.measured.status == "ok" or not at_speed]
        proofs = [
            {node for r in results if r.job.name == benchmark.name for node in r.proven}
            for benchmark in QUICK
        ]
        return set.intersection(*proofs)

    def culprits(self, findings: Iterable[Finding]) -> set[str]:
        """The nodes that explain whatever went wrong in a job that they were in."""
        return blamed_by(findings) | self.retired | self.lost | self.excluded

    def lacking(self, kind: str) -> set[str]:
        """The present nodes that have no output of this kind."""
        return {name for name in self.present if kind not in self.evidence.nodes[name].outputs}

    def left_out_of(self, name: str) -> set[str]:
        """The present nodes that are in no final job of this name."""
        tested = {node for r in self.final if r.job.name == name for node in r.job.nodes}
        return set(self.present) - tested
