"""The checks that need load: the GPU samples, and the counters before and after the tests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import ClusterStage
from efalaunch.checks import confined
from efalaunch.checks.load import AFTER_TIMEOUT, LOAD_CHECKS, judge_load
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware


class AfterLoad(ClusterStage):
    """Ends the sampler that the first job on each node started, and reads the node again.

    The node's outstanding logs come in the same command.
    """

    name = "after"
    always = True
    phase = "after"
    finding_ids = tuple(id for check in LOAD_CHECKS for id in check.rules)

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        """Within the margin of the probe's figure."""
        return 0

    def longest(self, plan: Plan) -> float:
        return 2 * AFTER_TIMEOUT

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        activity = session.roster.activity
        session.each(
            "Checking nodes after load",
            lambda node: session.stop_sampler(node, keep=activity(node).loaded),
            [node for node in nodes if activity(node).sampling],
        )
        return True

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        measured = [r for r in run.results if r.split and r.measured.busbw is not None]
        crossed = {node for result in measured for node in result.job.nodes}
        by_type: dict[str | None, dict[str, str]] = defaultdict(dict)
        for name, text in run.texts("after").items():
            if name in run.facts:
                by_type[run.type_of(name)][name] = text
        judge = confined.judge_load if run.evidence.confined else judge_load
        for texts in by_type.values():
            check = partial(judge, run.facts, texts, run.hardware[next(iter(texts))], crossed)
            found = run.checked(self.name, texts, frozenset(crossed), check)
            yield from share_blame(found, crossed & texts.keys() or texts)

    def lacking(self, run: Run) -> set[str]:
        return run.lacking("after")
