"""A last look at nodes that are to be ended or rebooted: are they in use, and what is wrong?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from efalaunch.acceptance.session import Session
from efalaunch.backends.subset import gpu_processes
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.probe import PROBE_TIMEOUT, parse_probe, probe_script
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.remote import Outcome, Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.secrets import redact
from efalaunch.util.text import name_list

_KERNEL_LOG = """\
# read the kernel log
{ sudo -n dmesg || dmesg; } 2>/dev/null | tail -n 20000
"""
_TIMEOUT = 60
#: How many other nodes are asked, to tell a dead node from a broken way in.
_WITNESSES = 3


@dataclass(frozen=True)
class LastLook:
    """What a node said, if anything."""

    probe: Outcome
    kernel_log: str = ""

    @property
    def uuids(self) -> list[str]:
        """Its GPUs'."""
        return [gpu.uuid for gpu in parse_probe(self.probe.stdout).gpus]


def look_at(shell: Shell, names: Sequence[str]) -> dict[str, LastLook]:
    """Read each node, which loads nothing."""

    def look(name: str) -> LastLook:
        probe = run_repeatable(shell, name, probe_script(), PROBE_TIMEOUT)
        log = run_repeatable(shell, name, _KERNEL_LOG, _TIMEOUT).stdout if probe.stdout else ""
        return LastLook(probe, log)

    return fan_out(look, names)


def require_idle(shell: Shell, names: Sequence[str], others: Sequence[str], verb: str) -> None:
    """Refuse nodes whose GPUs are or may be in use. `verb` is what was not done, like 'ended'.

    A node that is silent while others answer runs nobody's job.
    """
    answers = fan_out(lambda name: gpu_processes(shell, name), names)
    silent = [n for n, (o, _) in answers.items() if o.trouble == "unreachable" and not o.cut_off]
    way_in = len(silent) < len(names) and any(o.stdout for o, _ in answers.values())
    if silent and not way_in:
        hellos = fan_out(lambda n: shell.run(n, "# say hello", timeout=30), others[:_WITNESSES])
        way_in = any(outcome.ok for outcome in hellos.values())
    findings = [
        Finding(
            id="gpus-busy",
            severity="error",
            summary=f"The GPUs of {name} {'are' if processes else 'may be'} in use.",
            nodes=(name,),
            evidence=processes
            or ("nvidia-smi gave no list of processes" if outcome.ok else outcome.reason,),
        )
        for name, (outcome, processes) in answers.items()
        if processes != () and not (name in silent and way_in)
    ]
    if findings:
        raise UsageError(
            f"{name_list(f.nodes[0] for f in findings)} may be at work, so no node was {verb}.",
            "Stop that work first, or pass --force, which ends it.",
            findings,
        )


def causes_of(
    looks: Mapping[str, LastLook], hardware: Hardware | None, known: Mapping[str, Sequence[str]]
) -> dict[str, list[Finding]]:
    """What the node checks hold against each node, and whatever else its last verdict did."""
    causes = {}
    for name, look in looks.items():
        facts = {name: parse_probe(look.probe.stdout)} if look.probe.stdout else {}
        found = [f for f in judge_nodes(facts, hardware) if f.blames and f.severity == "error"]
        causes[name] = found + [
            Finding(
                id=id,
                severity="error",
                summary=f"Its last verdict was bad, for {id}.",
                nodes=(name,),
                blames=True,
            )
            for id in known.get(name, ())
            if id not in {finding.id for finding in found}
        ]
    return causes


def keep_files(session: Session, node: str, texts: Mapping[str, str]) -> None:
    """Put texts, by kind, in a node's folder. They are for people, and are never judged."""
    with session.journal.writing():
        for kind, text in texts.items():
            if text:
                session.journal.raw.save_text(node, kind, redact(text))


def enter_as_retired(
    session: Session, node: Node, look: LastLook | None, successor: str, causes: Sequence[Finding]
) -> None:
    """Put a node that was replaced before the tests on the run's record."""
    roster = session.roster
    roster.update([node])
    if look and look.probe.stdout:
        session.keep(node.name, "probe", look.probe.stdout)
    elif look:
        roster.lose(node.name, look.probe)
    roster.retire(node.name, successor, causes)
