"""After something went wrong on a node: whether it can still write files and answer sensibly."""

import shlex

from efalaunch.model.findings import Finding
from efalaunch.model.remote import Outcome

TIMEOUT = 60


def vitals_script(workdir: str) -> str:
    """Try to write in the tests' folder, and say in one word how that went."""
    return f"""\
# see whether the node can go on
cd {shlex.quote(workdir)} 2>/dev/null || {{ echo gone; exit; }}
if dd if=/dev/zero of=room.$$ bs=65536 count=16; then echo sound; else echo full; fi
rm -f room.$$
"""


def judge_vitals(node: str, outcome: Outcome) -> Finding | None:
    """Why the node must leave the tests, if it must. A script that was cut short shows nothing."""
    if outcome.trouble or outcome.stdout == "sound\n":
        return None
    if outcome.stdout == "full\n":
        summary = "/tmp took no more data during the tests."
        remedy = "Free some space, or enlarge the root volume."
        said = tuple(line[:300] for line in outcome.stderr.splitlines()[:1])
        return Finding(
            id="disk-full",
            severity="error",
            summary=summary,
            remedy=remedy,
            nodes=(node,),
            evidence=said,
            action="fix",
            blames=True,
        )
    if outcome.stdout == "gone\n":
        summary = "The tests' folder vanished, as it does in a reboot."
        remedy = "Check its uptime and what cleans /tmp, and verify again."
        return Finding(
            id="staging-failed",
            severity="warning",
            summary=summary,
            remedy=remedy,
            nodes=(node,),
            action="retest",
            unproven=True,
        )
    return garbled(node, "Its answer was not what the command prints.")


def garbled(node: str, reason: str) -> Finding:
    """For a node that answers, but not with anything that can be used."""
    summary = "The node answers with garbage, or without end, and was left out of further tests."
    remedy = "Log in to see what it prints, or replace it."
    return Finding(
        id="garbled-output",
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=(node,),
        evidence=(reason,),
        action="retest",
        unproven=True,
    )


def not_prepared(node: str, reason: str) -> Finding:
    """For a node on which the run's folder could not be made."""
    return Finding(
        id="staging-failed",
        severity="warning",
        summary=f"The node could not be prepared for tests: {reason.rstrip('.')}.",
        remedy="Check that /tmp and ~/.ssh have room.",
        nodes=(node,),
        action="retest",
        unproven=True,
    )


def stuck(node: str, reason: str) -> Finding:
    """For a node on which a job's processes outlive SIGKILL."""
    return Finding(
        id="ranks-stuck",
        severity="error",
        summary="The processes of a failed test could not be ended.",
        remedy="Reboot it.",
        nodes=(node,),
        evidence=(reason,),
        action="reboot",
        blames=True,
    )
