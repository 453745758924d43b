"""Chooses the remedy that fits what the logs show of the job's set-up."""

import re

from efalaunch.diagnosis.job import Claim, Job
from efalaunch.diagnosis.signatures import causes

_AWS = re.compile(r"(?i)\bip-\d+-\d+-\d+-\d+|\bi-[0-9a-f]{17}\b|\befa\b|_efa|NET/OFI|/opt/amazon")
_AWS_FACTS = ("plugin", "platform", "efa address", "peer")


def remedy_for(group: list[Claim], job: Job, explained: bool) -> str:
    """The remedy of merged claims, earliest first. `explained` says that an error precedes them."""
    cause, first = causes()[group[0].id], group[0].signature
    if own := next((one.remedy for one in group if one.remedy), ""):
        return own
    # These give the vaguest line first, and the reason in a later one.
    signatures = [one.signature for one in group] if cause.id in _REASON_LATER else [first]
    if own := next((row.remedy for row in signatures if row and row.remedy), ""):
        return own
    holds = {
        "explained": lambda: explained,
        "info_on": lambda: job.seen.info_on,
        "plugin_there": lambda: bool(job.said("plugin") or job.said("provider")),
        "on_aws": lambda: on_aws(job, group),
        "off_aws": lambda: not on_aws(job, group),
    }
    return next((text for name, text in cause.remedy_if.items() if holds[name]()), cause.remedy)


_REASON_LATER = ("plugin-missing", "launch-failed", "job-cancelled")


def on_aws(job: Job, group: list[Claim]) -> bool:
    """Whether anything shows that the job ran on EC2."""
    if job.hardware or job.seen.instances:
        return True
    if job.on_another_fabric:
        return False
    texts = [*job.hosts, *(line for one in group for _, line in one.lines)]
    efa = "efa" in job.said("provider") or any(map(job.said, _AWS_FACTS))
    return efa or any(map(_AWS.search, texts))
