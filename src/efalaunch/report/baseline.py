"""What changed since an earlier run. A regression is an error."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import RunRecord
from efalaunch.report import digest
from efalaunch.report.baseline_gpus import compare_gpus
from efalaunch.report.digest import BASELINE_PREFIX, Bandwidth
from efalaunch.report.words import moment, rate, size
from efalaunch.util.text import name_list, plural

#: A change in bandwidth within this share counts as noise. Provisional, like the floors.
NOISE_MARGIN = 0.05


@dataclass(frozen=True)
class _Change:
    """One test's median bandwidth in the two runs, at the largest size that both ran."""

    name: str
    size: int | None
    before: float
    now: float

    @property
    def share(self) -> float:
        return round(self.now / self.before - 1, 9)

    def __str__(self) -> str:
        where = "" if self.size is None else f" at {size(self.size)}"
        figures = f"{rate(self.before)} then, {rate(self.now)} GB/s now"
        return f"{self.name}{where}: {figures} ({self.share:+.1%})"


def compare(record: RunRecord, baseline: RunRecord, margin: float = NOISE_MARGIN) -> list[Finding]:
    """Findings on bandwidth, the GPUs, versions, the image and other findings, against `baseline`.

    Raises UsageError for runs that cannot be compared.
    """
    _refuse_unlike(record, baseline)
    changes, skipped = _changes(record, baseline)
    return worst_first(
        [
            *_bandwidth(changes, skipped, margin, baseline),
            *compare_gpus(record, baseline),
            *_new_findings(record, baseline),
            *_software(record, baseline),
        ]
    )


def _refuse_unlike(record: RunRecord, baseline: RunRecord) -> None:
    if (record.endpoint is None) != (baseline.endpoint is None):
        real, other = ("run", "baseline") if record.endpoint is None else ("baseline", "run")
        raise UsageError(
            f"The {other} was not on real AWS and the {real} was, so they cannot be compared.",
            "Give a baseline from the same kind of account.",
        )
    now, before = record.instance_type, baseline.instance_type
    if not (now and before):
        now, before = _gpu_models(record) or now, _gpu_models(baseline) or before
    if now != before:
        raise UsageError(
            f"The run was on {now or 'unknown hardware'} and the baseline on "
            f"{before or 'unknown hardware'}, so they cannot be compared.",
            "Give a baseline from the same instance type.",
        )


def _gpu_models(record: RunRecord) -> str:
    return ", ".join(sorted({gpu.name for node in record.nodes for gpu in node.gpus}))


def _changes(record: RunRecord, baseline: RunRecord) -> tuple[list[_Change], list[str]]:
    """The tests that can be compared, and why each of the baseline's others cannot."""
    ours = {result.name: result for result in digest.bandwidths(record)}
    changes, skipped = [], []
    for before in digest.bandwidths(baseline):
        if before.peaks:
            outcome = _change(ours.get(before.name), before)
            if isinstance(outcome, str):
                skipped.append(f"{before.name}: {outcome}")
            else:
                changes.append(outcome)
    return changes, skipped


def _change(now: Bandwidth | None, before: Bandwidth) -> _Change | str:
    if now is None or not now.peaks:
        return "not measured in this run"
    ours, theirs = (len(result.tests[-1].nodes) for result in (now, before))
    if ours != theirs:
        return f"ran on {plural(theirs, 'node')} then and {ours:,} now"
    new, old = now.by_size, before.by_size
    largest = max(new.keys() & old.keys(), default=None)
    if largest is not None:
        change = _Change(now.name, largest, old[largest], new[largest])
    elif new or old:
        return "the runs share no message size"
    else:
        change = _Change(now.name, None, median(before.peaks), median(now.peaks))
    return change if change.before > 0 else "the baseline measured no bandwidth"


def _bandwidth(
    changes: list[_Change], skipped: list[str], margin: float, baseline: RunRecord
) -> Iterator[Finding]:
    slower = [change for change in changes if change.share < -margin]
    faster = [change for change in changes if change.share > margin]
    noise = f"the {margin * 100:g}% noise margin"
    for change in slower:
        yield Finding(
            id="baseline-slower",
            severity="error",
            summary=f"{change.name} is {-change.share:.1%} slower than the baseline: "
            f"{rate(change.now)} against {rate(change.before)} GB/s, beyond {noise}.",
            remedy="Look at what changed since the baseline, or run again to rule out noise.",
            evidence=(str(change),),
            action="retest",
        )
    if changes:
        yield Finding(
            id="baseline-bandwidth",
            severity="info",
            summary=f"Against the run of {moment(baseline.started_at)}: {len(slower)} slower, "
            f"{len(faster)} faster, {len(changes) - len(slower) - len(faster)} within {noise}.",
            evidence=tuple(map(str, changes)),
        )
    if skipped or not changes:
        names = name_list(line.partition(":")[0] for line in skipped)
        yield Finding(
            id="baseline-not-compared",
            severity="warning",
            summary=f"{names if changes else 'Bandwidth'} could not be compared with the baseline.",
            remedy="Give a baseline of the same level and node count.",
            evidence=tuple(skipped) or ("The baseline has no bandwidth figures.",),
            unproven=not changes,
        )
    if digest.standing(baseline) != "pass":
        yield Finding(
            id="baseline-not-a-pass",
            severity="warning",
            summary=f"The baseline's own verdict is {digest.standing(baseline)}, so it may "
            "set a low bar.",
            remedy="Give a baseline that passed.",
        )


def _standing_findings(record: RunRecord) -> dict[str, Finding]:
    """By id, the worst finding that is about the final nodes. Names differ between clusters."""
    gone = {node.name for node in record.nodes if node.status == "replaced"}
    found: dict[str, Finding] = {}
    for finding in worst_first(record.findings):
        history = bool(finding.nodes) and gone.issuperset(finding.nodes)
        if not (history or finding.id.startswith(BASELINE_PREFIX) or finding.severity == "info"):
            found.setdefault(finding.id, finding)
    return found


def _new_findings(record: RunRecord, baseline: RunRecord) -> Iterator[Finding]:
    now, before = _standing_findings(record), _standing_findings(baseline)
    new = [
        finding
        for name, finding in now.items()
        if name not in before or (finding.severity, before[name].severity) == ("error", "warning")
    ]
    if new:
        yield Finding(
            id="baseline-new-findings",
            severity=new[0].severity,
            summary=f"New since the baseline: {name_list(finding.id for finding in new)}.",
            remedy="Follow each finding's own remedy.",
            evidence=tuple(f"{finding.id}: {finding.summary}" for finding in new),
        )
    if gone := [finding for name, finding in before.items() if name not in now]:
        yield Finding(
            id="baseline-findings-gone",
            severity="info",
            summary=f"No longer seen: {name_list(finding.id for finding in gone)}.",
            evidence=tuple(f"{finding.id}: {finding.summary}" for finding in gone),
        )


def _software(record: RunRecord, baseline: RunRecord) -> Iterator[Finding]:
    now, before = _versions(record), _versions(baseline)
    changed = [
        f"{name} {before.get(name, 'unknown')} -> {now.get(name, 'unknown')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changed:
        summary = f"Versions changed: {name_list(changed)}."
        yield Finding(
            id="baseline-versions", severity="info", summary=summary, evidence=tuple(changed)
        )
    for name, label, keys in (
        ("baseline-image", "image", ("image_id", "image_name")),
        ("baseline-place", "place", ("region", "zone_id")),
    ):
        known = [key for key in keys if baseline.context.get(key) and record.context.get(key)]
        old, new = (" ".join(run.context[key] for key in known) for run in (baseline, record))
        if old != new:
            yield Finding(id=name, severity="info", summary=f"The {label} changed: {old} -> {new}.")


def _versions(record: RunRecord) -> dict[str, str]:
    counts = digest.usual_versions(digest.final_nodes(record))
    return {name: " and ".join(sorted(seen)) for name, seen in counts.items()}
