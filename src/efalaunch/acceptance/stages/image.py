"""Getting --container's image ready on each node, beside that node's own tests."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import NodeStage
from efalaunch.acceptance.store.evidence import ContainerRun
from efalaunch.containers import pull, survey
from efalaunch.containers.pull import Pulled
from efalaunch.containers.reference import Reference, parse_reference
from efalaunch.containers.runtimes import wrapper
from efalaunch.jobs.direct import Wrapper
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job, Launch
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.util.text import name_list

_PULL, _PULL_LOG, _SURVEY = pull.JOB_ID, "container-pull-log", "container-survey"
_SURVEY_SECONDS = 15.0


@dataclass(frozen=True)
class Ready:
    """A node on which the image starts, and has PyTorch."""

    pulled: Pulled
    python: str
    survey: survey.Survey


class StartPull(NodeStage):
    """Leaves the pull running. It crosses the network, so it has to end before the pair tests."""

    name = "container-pull"
    needs_host = True

    def applies(self, plan: Plan) -> bool:
        return plan.options.container is not None

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        """Downloads are not modelled."""
        return 0

    def longest(self, plan: Plan) -> float:
        return pull.TIMEOUT

    def run(self, session: Session, node: str) -> None:
        evidence = session.journal.evidence
        evidence.container = evidence.container or ContainerRun(str(_reference(session)))
        session.start_script(node, _PULL, _pull_script(session, node), pull.TIMEOUT)


class SurveyImage(NodeStage):
    """Sees the pull to its end, and starts the image once to look through it.

    container-pull-log.txt starts with the pull's exit code, and container-survey.txt with the name
    of the interpreter.
    """

    name = "container-survey"
    needs_host = True
    finding_ids = ("container-images-differ",)

    def applies(self, plan: Plan) -> bool:
        return plan.options.container is not None

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return _SURVEY_SECONDS

    def longest(self, plan: Plan) -> float:
        return len(survey.PYTHONS) * survey.TIMEOUT

    def run(self, session: Session, node: str) -> None:
        outcome = session.run_script(node, _PULL, _pull_script(session, node), pull.TIMEOUT)
        ending = str(outcome.exit_code if outcome.ending == "exited" else outcome.ending)
        errors = outcome.errors or outcome.detail
        session.keep(node, _PULL, outcome.output)
        session.keep(node, _PULL_LOG, f"{ending}\n{errors}")
        if isinstance(pulled := pull.read_pull(ending, outcome.output, errors), Pulled):
            self._survey(session, node, pulled)

    def _survey(self, session: Session, node: str, pulled: Pulled) -> None:
        chosen = session.plan.options.container_python
        outputs = {}
        for number, python in enumerate([chosen] if chosen else survey.PYTHONS, 1):
            if not session.is_ready(node):
                return
            launches, members = {node: Launch(("survey.py",))}, {node: session.roster.member(node)}
            job = Job(f"{_SURVEY}-{number}", launches, members, 1, survey.TIMEOUT)
            ready = Ready(pulled, python, survey.Survey())
            handle = in_image(session, job, survey.survey_files(), {node: ready})
            outcome = handle.wait()
            if outcome.exit_code != 0 and not session.stopping:
                handle.kill()
            late = "It was ended at its deadline." if outcome.ending == "deadline" else ""
            outputs[python] = f"{outcome.output}{outcome.detail}{late}"
            if not survey.lacks_interpreter(outputs[python]):
                break
        # An interpreter that started says more than one that is not there.
        seen = {python: survey.read_survey(output) for python, output in outputs.items()}
        best = max(seen, key=lambda python: (bool(seen[python].torch), bool(seen[python].python)))
        session.keep(node, _SURVEY, f"{best}\n{outputs[best]}")

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        states = readiness(run)
        yield from about_the_image(
            [(node, state) for node, state in states.items() if isinstance(state, Finding)]
        )
        ids = {n: s.pulled.image_id for n, s in states.items() if isinstance(s, Ready)}
        if len(counts := Counter(filter(None, ids.values()))) > 1:
            yield Finding(
                id="container-images-differ",
                severity="warning",
                summary=f"The nodes have {len(counts)} different images under this name.",
                remedy="Pull it again on every node, or name it by its digest.",
                evidence=tuple(
                    f"{name_list(n for n in ids if ids[n] == each)}: {each}" for each in counts
                )[:12],
            )


def _reference(session: Session) -> Reference:
    return parse_reference(session.plan.options.container or "")


def _pull_script(session: Session, node: str) -> str:
    reference = _reference(session)
    runtimes = pull.runtimes_for(reference, session.launcher.runtimes)
    return pull.pull_script(reference, runtimes, session.roster.member(node).workdir)


def in_image(
    session: Session, job: Job, files: Mapping[str, str], ready: Mapping[str, Ready]
) -> Handle:
    """The job, with a container of the image on each node."""

    def wrap(node: str, folders: tuple[str, ...]) -> Wrapper:
        return wrapper(
            _reference(session),
            ready[node].pulled,
            ready[node].python,
            workdir=job.members[node].workdir,
            folders=folders,
            marker=session.workspace.marker(job.id),
        )

    return session.launcher.direct(job, files, wrap)


def readiness(run: Run) -> dict[str, Ready | Finding]:
    """For each present node that got so far, whether the image can be tested there."""
    outputs, logs, surveys = (run.texts(kind) for kind in (_PULL, _PULL_LOG, _SURVEY))
    states: dict[str, Ready | Finding] = {}
    for node in (name for name in run.present if name in logs and name not in run.lost):
        ending, errors = _parts(logs[node])
        pulled = pull.read_pull(ending, outputs.get(node, ""), errors)
        if isinstance(pulled, Finding):
            states[node] = pulled
        elif node in surveys:
            python, output = _parts(surveys[node])
            ready = Ready(pulled, python, survey.read_survey(output))
            states[node] = survey.judge_survey(output) or ready
    return states


def _parts(text: str) -> tuple[str, str]:
    """The line after a file's heading, and the rest."""
    first, _, rest = text.partition("\n")[2].partition("\n")
    return first, rest


def about_the_image(seen: Sequence[tuple[str, Finding]]) -> Iterator[Finding]:
    """One finding for each cause. It names its nodes only as evidence, so none is doubted."""
    groups: dict[tuple[str, str], list[tuple[str, Finding]]] = defaultdict(list)
    for node, finding in seen:
        groups[finding.id, finding.remedy].append((node, finding))
    for group in groups.values():
        first, where = group[0][1], name_list(dict.fromkeys(node for node, _ in group))
        evidence = (*first.evidence, f"Seen on {where}.")
        yield replace(first, nodes=(), blames=False, evidence=evidence)
