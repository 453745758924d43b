"""Where every test runs inside the user's image and none was on EFA: what that image lacks."""

from collections.abc import Iterator, Sequence

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import ClusterStage
from efalaunch.containers import survey
from efalaunch.containers.causes import why_not_efa
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.jobs.job import Job, Launch
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware


class OwnImage(ClusterStage):
    """Looks through the image on one node. It explains a failure, so a pass does not need it."""

    name = "own-image"
    phase = "after"

    def applies(self, plan: Plan) -> bool:
        return plan.confined

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return 0

    def longest(self, plan: Plan) -> float:
        return survey.TIMEOUT

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        run = session.so_far()
        node = next(filter(session.is_ready, _all_off_efa(run)), None)
        if node and not run.texts(self.name):
            launches, members = {node: Launch(("survey.py",))}, {node: session.roster.member(node)}
            job = Job(self.name, launches, members, 1, survey.TIMEOUT)
            session.keep(node, self.name, session.launcher.ranks(job).wait().output)
        return True

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        for node, text in run.texts(self.name).items():
            if log := _all_off_efa(run).get(node):
                yield why_not_efa(survey.read_survey(text), log, ())


def _all_off_efa(run: Run) -> dict[str, HostEvidence]:
    """Each node's latest log from across the network, unless some node was on EFA."""
    logs = [(n, log) for r in run.results if r.scope != "node" for n, log in r.logs.items()]
    if any(log.transport == "efa" for _, log in logs):
        return {}
    return {node: log for node, log in logs if log.transport != "unknown"}
