"""From the measurements of a cluster's GPUs to findings, retests and the figures of a report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from efalaunch.compute import speed
from efalaunch.compute.output import Metric
from efalaunch.compute.subject import Subject, grouped
from efalaunch.compute.vote import hold_vote, judge_vote
from efalaunch.model.findings import Finding
from efalaunch.model.record import Agreement, GpuFigures, GpuStatus

FINDING_IDS = (
    *("gpu-slow", "gpu-below-peers", "gpu-faded", "gpus-slow-throughout"),
    *("gpu-wrong-results", "gpu-dissented", "gpu-vote-split"),
    *("compute-not-run", "compute-broke"),
)


class Assessment:
    """What the measurements say so far."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._subjects = subjects
        self._by_node = {own[0].node: own for own in grouped(subjects, lambda s: s.node)}
        self._vote = hold_vote(subjects)
        self._all_standings = speed.standings(subjects)
        self._standings: dict[Subject, dict[Metric, speed.Standing]] = defaultdict(dict)
        for standing in self._all_standings:
            self._standings[standing.subject][standing.metric] = standing
        # Where the test fails on many GPUs, the fault is likelier its own than theirs.
        failures = sum(bool(subject.first.error) for subject in subjects)
        self._test_works = failures <= max(1, len(subjects) // 4) and failures < len(subjects)

    def to_retest(self) -> set[str]:
        """The nodes that have had no retest, and have a GPU that stands out."""
        return {
            subject.node
            for subject in self._subjects
            if subject.retest is None
            and (
                subject in self._vote.dissent
                or (subject.first.error and self._test_works)
                or any(standing.stood_out for standing in self._standings[subject].values())
            )
        }

    def findings(self) -> list[Finding]:
        """Those that blame or doubt are each about one node."""
        return list(self._findings)

    @cached_property
    def _findings(self) -> list[Finding]:
        return [
            *judge_vote(self._vote),
            *speed.judge_standings(self._all_standings),
            *speed.judge_burn(self._subjects),
            *speed.judge_against_published(self._subjects),
            *self._unfinished(),
        ]

    def _unfinished(self) -> Iterator[Finding]:
        failed = (subject for subject in self._subjects if subject.first.error)
        for alike in grouped(failed, lambda s: (s.node, *(test.error for test in s.tests))):
            subject = alike[0]
            which = ", ".join(str(each.gpu.index) for each in alike)
            evidence = tuple(
                f"{subject.node} GPU {which}: {test.error or 'its retest finished'}"
                for test in subject.tests
            )
            reason = (subject.first.error or "").rstrip(".")
            twice = len(subject.tests) > 1 and all(t.started and t.error for t in subject.tests)
            if twice and self._test_works and len(alike) == 1:
                yield Finding(
                    id="compute-broke",
                    severity="warning",
                    summary=f"The compute test broke off twice on {subject.name}, and finished "
                    f"on its peers: {reason}.",
                    remedy="Look for an Xid among the other findings, or run --level deep.",
                    nodes=(subject.node,),
                    evidence=evidence,
                    action="retest",
                    unproven=True,
                )
                continue
            what = "did not finish" if subject.first.started else "could not start"
            what += "" if subject.main.error else " at first"
            yield Finding(
                id="compute-not-run",
                severity="warning",
                summary=f"The compute test {what}: {reason}.",
                remedy="That says nothing against the GPUs. It needs python3, and a CUDA with "
                "cuBLAS that the driver supports, as a Base Deep Learning AMI has.",
                nodes=(subject.node,),
                evidence=evidence,
            )

    def figures(self, node: str) -> tuple[GpuFigures, ...]:
        """What a report shows of a node's GPUs."""
        return tuple(map(self._figures, self._by_node.get(node, ())))

    def _figures(self, subject: Subject) -> GpuFigures:
        standings, main = self._standings[subject], subject.main

        def best(metric: Metric) -> float | None:
            values = [test.figures[metric] for test in subject.tests if metric in test.figures]
            return round(max(values), 2) if values else None

        def share(metric: Metric) -> float | None:
            standing = standings.get(metric)
            return round(standing.share, 3) if standing and standing.peers > 1 else None

        end = main.figures.get("tflops")
        return GpuFigures(
            index=subject.gpu.index,
            uuid=subject.gpu.uuid,
            status=self._status(subject),
            results=self._agreement(subject),
            precision=main.precision,
            tflops=best("tflops"),
            memory_gbs=best("memory_gbs"),
            host_gbs=best("host_gbs"),
            tflops_share=share("tflops"),
            memory_share=share("memory_gbs"),
            host_share=share("host_gbs"),
            load_seconds=None if main.seconds is None else round(main.seconds, 1),
            end_over_start=round(end / main.start_tflops, 3) if end and main.start_tflops else None,
            retested=subject.retest is not None,
        )

    def _status(self, subject: Subject) -> GpuStatus:
        standings = self._standings[subject].values()
        if self._vote.is_wrong(subject):
            return "wrong"
        if any(standing.at_fault for standing in standings):
            return "slow"
        if subject in self._vote.dissent or any(standing.low for standing in standings):
            return "suspect"
        return "untested" if subject.main.error else "ok"

    def _agreement(self, subject: Subject) -> Agreement:
        if subject in self._vote.dissent:
            return "dissented"
        agreed = subject in self._vote.agreed and subject not in self._vote.split
        return "agreed" if agreed else "undecided"
