"""The environment of --conda, which the PyTorch test then uses."""

from collections.abc import Iterator, Sequence

from efalaunch.acceptance import conda
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import NodeStage
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.remote import Outcome


class Conda(NodeStage):
    """Keeps the listing in conda.txt, and the exit code and last errors in conda-log.txt."""

    name = "conda"
    needs_gpus = False
    finding_ids = (
        *("conda-missing", "conda-denied", "conda-no-route", "conda-unsatisfiable"),
        *("conda-failed", "conda-no-pytorch", "conda-wrong-channel", "conda-unproven"),
    )

    def applies(self, plan: Plan) -> bool:
        return plan.conda is not None

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        """Downloads are not modelled."""
        return 0

    def longest(self, plan: Plan) -> float:
        return conda.TIMEOUT

    def run(self, session: Session, node: str) -> None:
        if session.prepare(node):
            script = conda.install_script(conda.parse_specs(session.plan.conda or ""))
            outcome = session.run_script(node, "conda", script, conda.TIMEOUT)
            ending = outcome.exit_code if outcome.ending == "exited" else outcome.ending
            session.keep(node, "conda", outcome.output)
            session.keep(node, "conda-log", f"{ending}\n{outcome.errors or outcome.detail}")

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        listings = run.texts("conda")
        for node, log in run.texts("conda-log").items():
            ending, _, errors = _body(log).partition("\n")
            outcome = Outcome(None, stderr=errors, trouble="timeout")
            if ending.isdecimal() and len(ending) <= 3:
                outcome = Outcome(int(ending), _body(listings.get(node, "")), errors)
            yield from conda.judge_install(node, outcome)

    def lacking(self, run: Run) -> set[str]:
        return run.lacking("conda-log")


def _body(text: str) -> str:
    return text.partition("\n")[2]
