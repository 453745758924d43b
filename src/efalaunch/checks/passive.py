"""The checks of `health`, which may run beside a job: one script that only reads."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from efalaunch.checks.catalog import efa_log, gpus, software, telemetry
from efalaunch.checks.check import Check, Subject, readings_of, run_checks
from efalaunch.checks.judge import subject_of
from efalaunch.checks.probe import NODE_CHECKS, NodeFacts, parse_probe
from efalaunch.checks.readings import longest_wait, script_for
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware


def _judge_plugin(node: Subject) -> Iterator[Finding]:
    for finding in software.TOOLS.judge(node):
        if finding.id == "plugin-missing":
            remedy = f"Jobs in a container that has its own are not affected. {finding.remedy}"
            yield replace(finding, severity="warning", action=None, remedy=remedy)


_PLUGIN = Check(
    "the plugin",
    software.TOOLS.readings,
    _judge_plugin,
    {"plugin-missing": "Warning: the host has none; a container may bring its own."},
    decisive=False,
)
#: What `health` checks beyond the node checks, or in another way.
OWN_CHECKS = (_PLUGIN, efa_log.DRIVER, telemetry.THROTTLING_NOW)
#: Busy GPUs, and a lack of mpirun or nccl-tests, only stand in the way of our own tests.
PASSIVE_CHECKS = (*(c for c in NODE_CHECKS if c not in (gpus.BUSY, software.TOOLS)), *OWN_CHECKS)
_READINGS = (*readings_of(PASSIVE_CHECKS), telemetry.EFA_TRAFFIC)

#: Seconds within which the script ends, whatever hangs.
PASSIVE_TIMEOUT = longest_wait(_READINGS) + 10


@cache
def passive_script() -> str:
    """The script, which changes nothing and puts nothing on a GPU."""
    return script_for("read the node's health", _READINGS)


def parse_passive(text: str) -> NodeFacts:
    """Read the script's output. Whatever is missing or malformed becomes unknown."""
    return parse_probe(text, _READINGS)


def judge_passive(facts: Mapping[str, NodeFacts], hardware: Hardware | None) -> list[Finding]:
    """Findings for one node each. The nodes are of one instance type."""
    subjects = {name: subject_of(node, hardware, node.answers) for name, node in facts.items()}
    remedy = "Put that right on the node, or waive check-unknown."
    return [
        replace(finding, remedy=remedy) if finding.id == "check-unknown" else finding
        for finding in run_checks(PASSIVE_CHECKS, subjects)
    ]
