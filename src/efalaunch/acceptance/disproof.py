"""Which earlier causes against a node a run disproves by not finding them."""

from efalaunch.acceptance.stages import STAGES
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.compute.judge import FINDING_IDS as OF_COMPUTE
from efalaunch.model.health import FROM_EC2
from efalaunch.model.record import NodeRecord

#: These show against other pairs, and two nodes make only one.
_BY_COMPARISON = ("slow-node", "flaky-node")
_FEWEST_COMPARED = 3


def would_have_found(evidence: Evidence, node: NodeRecord, cause: str) -> bool:
    """Whether the run would have this finding on the node, if the node still had the fault."""
    if cause in evidence.waived:
        return True
    if cause in FROM_EC2:
        return False
    if cause in OF_COMPUTE:
        # A run can pass where this test could not start.
        return bool(node.compute) and all(gpu.status != "untested" for gpu in node.compute)
    if cause in _BY_COMPARISON and _left_out_its_partners(evidence):
        return False
    finders = {stage.name for stage in STAGES if cause in stage.finding_ids}
    return not finders or not finders.isdisjoint(evidence.stages or ())


def _left_out_its_partners(evidence: Evidence) -> bool:
    few = sum(entry.answers for entry in evidence.nodes.values()) < _FEWEST_COMPARED
    return few and any(finding.id == "some-nodes-only" for finding in evidence.advisories)
