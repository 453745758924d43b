"""NVIDIA's own diagnostics, at the deep level."""

from collections.abc import Sequence

from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import NodeStage
from efalaunch.checks.catalog.dcgm import DCGM, DCGM_TIMEOUT, dcgm_script, judge_dcgm
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware

_SECONDS = 630.0


class Dcgm(NodeStage):
    """`dcgmi diag` on every node at once."""

    name = "dcgm"
    needs_host = True
    finding_ids = tuple(DCGM.rules)

    def applies(self, plan: Plan) -> bool:
        return plan.level == "deep"

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return _SECONDS

    def longest(self, plan: Plan) -> float:
        return DCGM_TIMEOUT

    def run(self, session: Session, node: str) -> None:
        outcome = session.run_script(node, "dcgm", dcgm_script(), DCGM_TIMEOUT, loads_gpus=True)
        if session.roster[node].answers and not session.stopping:
            session.keep(node, "dcgm", outcome.output)

    def judge(self, run: Run, earlier: Sequence[Finding]) -> list[Finding]:
        outputs = run.texts("dcgm")
        return share_blame(judge_dcgm(outputs, run.expected), outputs)

    def lacking(self, run: Run) -> set[str]:
        return run.lacking("dcgm")
