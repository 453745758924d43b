"""One sweep after another over the same source."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime

from efalaunch.checks.probe import NodeFacts
from efalaunch.model.findings import Finding
from efalaunch.model.progress import Progress
from efalaunch.monitor import counters, ec2_findings
from efalaunch.monitor.changes import Changes
from efalaunch.monitor.judge import CHECK_IDS, conclude, for_people, judge_answers
from efalaunch.monitor.reader import Reader
from efalaunch.monitor.result import Health
from efalaunch.monitor.sources import Source

FINDING_IDS = frozenset(
    {*CHECK_IDS, *counters.FINDING_IDS, *ec2_findings.FINDING_IDS}
    | {"check-unknown", "unreachable", "hosts-unread"}
)


class Sweeper:
    """Between sweeps it keeps each node's last counters, and what has been reported."""

    def __init__(self, source: Source, waived: Collection[str] = ()) -> None:
        self._source, self._waived = source, waived
        self._reader, self._changes = Reader(), Changes()
        self._samples = counters.load_samples(source.counters_file) if source.counters_file else {}

    def sweep(self, progress: Progress | None = None) -> Health:
        """Read every node at once, and judge them."""
        source, progress, started = self._source, progress or Progress(), time.monotonic()
        found = source.refresh()
        progress.phase("Reading the nodes", len(source.nodes))
        answers = self._reader.read(source.shell, [node.name for node in source.nodes], progress)
        now = datetime.now(UTC)
        facts = {name: each for name, each in answers.items() if isinstance(each, NodeFacts)}
        found += judge_answers(answers, source.hardware, source.unreachable_remedy)
        found += self._growth(facts, now.timestamp())
        self._samples = {name: each for name, each in self._samples.items() if name in answers}
        nodes, found = conclude(source.nodes, facts, found, self._waived)
        health = Health(
            nodes=nodes,
            findings=for_people(found),
            checked_at=now,
            endpoint=source.endpoint,
            facts=facts,
        )
        health = source.settle(health, self._waived)
        changes = self._changes.since_last(health)
        return replace(health, changes=changes, seconds=time.monotonic() - started)

    def save_counters(self) -> None:
        """Leave them for the next command on this machine to compare with."""
        if self._source.counters_file:
            counters.save_samples(self._source.counters_file, self._samples)

    def _growth(self, facts: Mapping[str, NodeFacts], at: float) -> Iterator[Finding]:
        for name, each in facts.items():
            sample = counters.sample_of(each, at)
            if before := self._samples.get(name):
                yield from (
                    replace(f, nodes=(name,)) for f in counters.judge_growth(before, sample)
                )
            if sample.efa or sample.nvlink:
                self._samples[name] = sample
