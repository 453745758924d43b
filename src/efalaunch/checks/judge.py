"""Judging what the probe found on every node."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from efalaunch.checks.check import Subject, run_checks
from efalaunch.checks.predictions import ANSWERED_BY_TESTS
from efalaunch.checks.probe import NODE_CHECKS, NodeFacts
from efalaunch.checks.readings import Answers
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware


def subject_of(
    facts: NodeFacts, hardware: Hardware | None, latest: Answers, crossed: bool = False
) -> Subject:
    """One node, as a judge sees it."""
    return Subject(facts.answers, facts.toolchain, facts.versions, hardware, latest, crossed)


def judge_nodes(
    facts: Mapping[str, NodeFacts], hardware: Hardware | None, working: Collection[str] = ()
) -> list[Finding]:
    """Findings for one node each. Without `hardware`, nodes are compared with each other.

    `working` names the nodes on which the tests have run over EFA at full speed.
    """
    subjects = {name: subject_of(node, hardware, node.answers) for name, node in facts.items()}
    for name in subjects.keys() & working:
        subjects[name] = replace(subjects[name], answered=ANSWERED_BY_TESTS)
    return run_checks(NODE_CHECKS, subjects)
