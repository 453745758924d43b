"""What every report says about a run, worked out in one place so that they agree."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from efalaunch.model.findings import Finding, Verdict, worst_first
from efalaunch.model.record import NodeRecord, RunRecord, Scope, TestRecord, TestStatus
from efalaunch.report.words import action, duration, evidence, measured, money, rate, status
from efalaunch.util.text import name_list, plural

#: The start of the id of every finding that compares two runs.
BASELINE_PREFIX = "baseline-"
#: A check that the tests disproved. Its first line of evidence is what the node printed.
CONTRADICTED = "check-contradicted"

_WORST_FIRST: tuple[TestStatus, ...] = ("hung", "failed", "slow", "unproven", "ok")
_SCOPES: tuple[Scope, ...] = ("cluster", "pair", "node")


@dataclass(frozen=True)
class Bandwidth:
    """The jobs of one name, on the nodes that the verdict is about."""

    name: str
    scope: Scope
    split: bool
    tests: tuple[TestRecord, ...]
    #: The peak of each job that gave one, lowest first.
    peaks: tuple[float, ...]
    floor: float | None
    ceiling: float | None
    status: TestStatus
    #: Why the worst job is not ok, in a few words.
    reason: str = ""

    @property
    def label(self) -> str:
        """The name, marked as a split test where the name does not say so."""
        return f"{self.name} (split)" if self.split and "split" not in self.name else self.name

    @property
    def typical(self) -> float | None:
        """The median peak."""
        return median(self.peaks) if self.peaks else None

    @property
    def by_size(self) -> dict[int, float]:
        """The jobs' median bus bandwidth at each message size."""
        figures = defaultdict(list)
        for test in self.tests:
            for row in test.rows:
                if measured(row.busbw):
                    figures[row.size].append(row.busbw)
        return {size: median(values) for size, values in figures.items()}

    @property
    def figure(self) -> str:
        """The peak, or the range of the peaks."""
        ends = [rate(peak) for peak in (*self.peaks[:1], *self.peaks[-1:])]
        return " to ".join(dict.fromkeys(ends)) or "-"

    @property
    def outcome(self) -> str:
        """'ok', or how many jobs were not, and why: '4 of 64 slow: behind its peers'."""
        return f"{self._tally}: {self.reason}" if self.reason else self._tally

    @property
    def _tally(self) -> str:
        word = "not proven" if self.status == "unproven" else self.status
        if len(self.tests) == 1:
            return word
        amiss = Counter(test.status for test in self.tests if test.status != "ok")
        if not amiss:
            return f"all {len(self.tests):,} ok"
        return f"{amiss.total():,} of {len(self.tests):,} {word if len(amiss) == 1 else 'not ok'}"


@dataclass(frozen=True)
class Problem:
    """One thing for the reader to act on: a cause, where it lies, and what to do."""

    id: str
    #: 'bad', 'error', 'unproven', 'replaced', 'removed', 'waived', 'baseline' or 'warning'.
    kind: str
    nodes: tuple[str, ...]
    cause: str
    action: str
    #: The action in a word, for when there is no room for more.
    verb: str = ""
    #: The instance ids of bad nodes, where known.
    instances: tuple[str, ...] = ()
    #: What a node printed, where the cause cannot be judged without it.
    quote: str = ""

    @property
    def names_its_nodes(self) -> bool:
        """Whether the cause's opening words name every node, so that a label would repeat them."""
        opening = {word.rstrip(".") for word in re.findall(r"[\w.-]+", self.cause[:60])}
        return opening.issuperset(self.nodes)


def standing(record: RunRecord) -> Verdict:
    """The verdict to show: a run that did not finish has not passed."""
    return "inconclusive" if record.verdict == "pass" and not record.complete else record.verdict


def final_nodes(record: RunRecord) -> list[NodeRecord]:
    """The nodes that the verdict is about."""
    return [node for node in record.nodes if node.status != "replaced"]


def final_tests(record: RunRecord) -> list[TestRecord]:
    """The jobs that the verdict is about."""
    gone = {node.name for node in record.nodes if node.status == "replaced"}
    return [test for test in record.tests if test.current and gone.isdisjoint(test.nodes)]


def headline(record: RunRecord) -> str:
    """The verdict's reason, in one sentence."""
    count = Counter(node.status for node in record.nodes)
    total = plural(len(final_nodes(record)), "node")
    if standing(record) == "pass":
        gone = Counter(map(status, record.nodes))
        changes = [
            f"{verb} {gone[word]:,}"
            for word, verb in (("replaced", "replacing"), ("removed", "removing"))
            if gone[word]
        ]
        after = f", after {' and '.join(changes)}" if changes else ""
        waived = list(dict.fromkeys(f.id for f in record.findings if f.waived))
        waivers = f", with {plural(len(waived), 'waiver')} ({name_list(waived)})" if waived else ""
        return f"{count['good']:,} of {total} passed{after}{waivers}."
    unfinished = "" if record.complete else " The run did not finish."
    if count["bad"]:
        verb = "is" if count["bad"] == 1 else "are"
        return f"{count['bad']:,} of {total} {verb} bad.{unfinished}"
    if record.verdict == "fail":
        return f"The cluster failed, and no single node is to blame.{unfinished}"
    if unfinished:
        return "The run did not finish, so nothing is proven."
    if count["unknown"]:
        return f"Evidence is missing for {count['unknown']:,} of {total}."
    return "Evidence that a pass needs is missing."


def subject(record: RunRecord) -> str:
    """What was tested and for how long: '64 x p5.48xlarge, level standard, 4m 10s'."""
    count = len(final_nodes(record))
    what = f"{count:,} x {record.instance_type}" if record.instance_type else plural(count, "node")
    return f"{what}, level {record.level}, {duration(elapsed(record))}"


def endpoint_note(record: RunRecord) -> str | None:
    """The warning that every report carries when something stood in for AWS."""
    if record.endpoint is None:
        return None
    return f"Not real AWS: this run used the endpoint {record.endpoint}"


def elapsed(record: RunRecord) -> float:
    """The run's length in seconds."""
    return max(0.0, record.finished_at.timestamp() - record.started_at.timestamp())


def total_cost(record: RunRecord) -> float | None:
    """What the run cost at the list price, where the price is known."""
    costs = [phase.cost_usd for phase in record.phases if measured(phase.cost_usd)]
    return sum(costs) if costs else None


def fate(record: RunRecord) -> str | None:
    """What became of our cluster, and what it cost."""
    if record.cluster_state is None:
        return None
    name = f"Cluster {record.cluster}" if record.cluster else "The cluster"
    price = f" at {money(record.hourly_usd)} an hour" if measured(record.hourly_usd) else ""
    prepaid = record.context.get("market") == "capacity-block"
    paying = "in its prepaid Capacity Block" if prepaid else f"and billing{price}"
    state = {
        "running": f"{name} is still running {paying}.",
        "removed": f"{name} was removed.",
        "leftovers": f"{name} was NOT fully removed, and may still be billing.",
    }[record.cluster_state]
    cost = total_cost(record)
    return state if cost is None else f"{state} This run cost about {money(cost)} at list price."


def bandwidths(record: RunRecord) -> list[Bandwidth]:
    """One entry a test name. The first is the headline: a split test, where there is one."""
    by_name = defaultdict(list)
    for test in final_tests(record):
        by_name[test.name].append(test)
    return sorted(
        (_bandwidth(tests, record.findings) for tests in by_name.values()),
        key=lambda b: (not b.split, b.name != "all_reduce_split", _SCOPES.index(b.scope)),
    )


def _bandwidth(tests: Sequence[TestRecord], findings: Sequence[Finding]) -> Bandwidth:
    first, worst = tests[0], min(tests, key=lambda test: _WORST_FIRST.index(test.status))
    return Bandwidth(
        name=first.name,
        scope=first.scope,
        split=first.split,
        tests=tuple(tests),
        peaks=tuple(sorted(t.peak_busbw for t in tests if measured(t.peak_busbw))),
        floor=max((t.floor for t in tests if measured(t.floor)), default=None),
        ceiling=max((t.ceiling for t in tests if measured(t.ceiling)), default=None),
        status=worst.status,
        reason=_reason(worst, findings),
    )


def _reason(test: TestRecord, findings: Sequence[Finding]) -> str:
    """Why a job is not ok, which its figure and floor alone may not show."""
    if test.status == "slow":
        # Floors apply to the largest size, which need not be the peak.
        last = max(test.rows, key=lambda row: row.size).busbw if test.rows else test.peak_busbw
        if measured(last) and measured(test.floor) and last < test.floor:
            peak_passes = measured(test.peak_busbw) and test.peak_busbw >= test.floor
            return f"{rate(last)} at the largest size" if peak_passes else "under the floor"
        return "behind its peers" if test.scope != "cluster" else ""
    if test.status not in ("failed", "unproven"):
        return ""
    if test.scope != "node" and test.transport not in ("efa", "unknown"):
        over = {"socket": "over TCP", "mixed": "partly off EFA"}
        return f"ran {over.get(test.transport, 'without EFA')}"
    wanted, nodes = "error" if test.status == "failed" else "unproven", set(test.nodes)
    ids = dict.fromkeys(
        f.id
        for f in findings
        if (f.waived or kind_of(f) == wanted) and not (f.nodes and nodes.isdisjoint(f.nodes))
    )
    if not ids:
        return "" if measured(test.peak_busbw) else "no result"
    return f"see {name_list(ids, 2)}"


def causes(record: RunRecord) -> dict[str, Finding]:
    """By node, the finding that best explains its status: blame first, then severity."""
    best: dict[str, Finding] = {}
    left_for = {node.name: node.replaced_for for node in record.nodes if node.replaced_for}
    for finding in record.findings if left_for else ():
        for name in finding.nodes:
            if finding.id in left_for.get(name, ()):
                best.setdefault(name, finding)
    for finding in sorted(worst_first(record.findings), key=lambda f: (not f.blames, f.waived)):
        if finding.blames or finding.severity != "info" or finding.unproven:
            for name in finding.nodes:
                best.setdefault(name, finding)
    return best


def kind_of(finding: Finding) -> str:
    """Its severity, or 'waived', or 'unproven' for a gap in the evidence."""
    if finding.waived:
        return "waived"
    return "unproven" if finding.unproven and finding.severity != "error" else finding.severity


def problems(record: RunRecord) -> list[Problem]:
    """Each bad node, then other errors and gaps, then replaced nodes, then warnings."""
    why = causes(record)
    blamed: dict[tuple[str, Finding | None], list[NodeRecord]] = defaultdict(list)
    for node in record.nodes:
        if node.status in ("bad", "replaced"):
            blamed[status(node), why.get(node.name)].append(node)
    found = [_blame(kind, finding, nodes) for (kind, finding), nodes in blamed.items()]
    told = {node.name for nodes in blamed.values() for node in nodes}
    found += [
        Problem(f.id, kind_of(f), f.nodes, f.summary, action(f), f.action or "", (), _quote(f))
        for f in worst_first(record.findings)
        if kind_of(f) != "info" and (f.waived or not (f.nodes and told.issuperset(f.nodes)))
    ]
    found += [
        Problem(f.id, "baseline", (), f.summary, "")
        for f in record.findings
        if f.severity == "info" and f.id.startswith(BASELINE_PREFIX)
    ]
    order = ("bad", "error", "unproven", "replaced", "removed", "waived", "baseline", "warning")
    return sorted(found, key=lambda problem: order.index(problem.kind))


def _quote(finding: Finding) -> str:
    return "".join(evidence(finding)[:1]) if finding.id == CONTRADICTED else ""


def _blame(kind: str, finding: Finding | None, nodes: Sequence[NodeRecord]) -> Problem:
    names = tuple(node.name for node in nodes)
    cause = finding.summary if finding else "No cause was recorded."
    if kind == "bad":
        ids = tuple(node.instance_id for node in nodes if node.instance_id)
        if finding is None:
            return Problem("", kind, names, cause, "", instances=ids)
        return Problem(finding.id, kind, names, cause, action(finding), finding.action or "", ids)
    reasons = ", ".join(dict.fromkeys(each for node in nodes for each in node.replaced_for))
    heirs = ", ".join(node.replaced_by for node in nodes if node.replaced_by)
    done = f"Replaced by {heirs}" if heirs else "Removed from the cluster"
    done += f" for {reasons}." if reasons else "."
    if finding is None and reasons:
        return Problem(reasons, kind, names, done, "")
    return Problem(finding.id if finding else "", kind, names, cause, done)


def grouped(found: Iterable[Problem]) -> list[Problem]:
    """Problems with the same id as one, worded as the first of them."""
    alike = defaultdict(list)
    for problem in found:
        alike[problem.kind, problem.id].append(problem)
    merged = []
    for first, *rest in alike.values():
        nodes = tuple(dict.fromkeys(name for each in (first, *rest) for name in each.nodes))
        others = sum(each.cause != first.cause for each in rest)
        cause = f"{first.cause} ({others:,} more like it.)" if others else first.cause
        todo = "Already replaced." if rest and first.kind == "replaced" else first.action
        ids = tuple(dict.fromkeys(name for each in (first, *rest) for name in each.instances))
        merged.append(replace(first, nodes=nodes, cause=cause, action=todo, instances=ids))
    return merged


def off_efa(record: RunRecord) -> list[str]:
    """The transports other than EFA that jobs were seen to use."""
    return sorted({test.transport for test in final_tests(record)} - {"efa", "unknown"})


def proof_note(record: RunRecord) -> str:
    """How many nodes have log lines that prove EFA."""
    nodes = final_nodes(record)
    note = f"EFA is proven on {sum(bool(n.proof) for n in nodes):,} of {plural(len(nodes), 'node')}"
    others = off_efa(record)
    return f"{note}; some tests ran over {', '.join(others)}" if others else note


def usual_versions(nodes: Iterable[NodeRecord]) -> dict[str, Counter[str]]:
    """By component, how many nodes have each version."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for node in nodes:
        for component, version in node.versions.items():
            if version:
                counts[component][version] += 1
    return dict(counts)
