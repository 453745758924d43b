"""--waive: a person overrules a finding. Proof of EFA and right results cannot be overruled."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from efalaunch.acceptance.stages import STAGES
from efalaunch.acceptance.verdict import jobs, nodes
from efalaunch.diagnosis.signatures import causes
from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding

NEVER_WAIVED = frozenset(
    {
        *("efa-unproven", "socket-fallback", "not-efa", "evidence-misplaced", "single-node"),
        "no-idle-peers",
        *("not-tested", "incomplete", "test-unreadable", "test-lost", "tooling-failed"),
        *("wrong-results", "gpu-wrong-results", "pytorch-unproven"),
        *("container-runtime-missing", "container-pull-failed", "container-not-started"),
        *("container-no-pytorch", "container-no-plugin", "container-plugin-off-path"),
        *("container-plugin-shadowed", "container-plugin-broken", "container-cuda-mismatch"),
        *("container-not-efa", "container-failed", "container-unproven"),
    }
)
_BASELINE_IDS = (
    "baseline-slower",
    "baseline-not-compared",
    "baseline-not-a-pass",
    "baseline-new-findings",
)


def waivable_ids() -> set[str]:
    """Every finding that a run can have, less those that cannot be waived."""
    ids = {id for stage in STAGES for id in stage.finding_ids}
    return {*ids, *jobs.FINDING_IDS, *nodes.FINDING_IDS, *_BASELINE_IDS, *causes()} - NEVER_WAIVED


def parse_waivers(given: Iterable[str], also: Collection[str] = ()) -> list[str]:
    """The ids that --waive names. A slip is refused, since it could cost a cluster.

    `also` has the ids that the command has beyond those of a run.
    """
    words = (word for text in given for word in text.replace(",", " ").split())
    ids = list(dict.fromkeys(word.lower().replace("_", "-") for word in words))
    for id in ids:
        if id in NEVER_WAIVED:
            raise UsageError(
                f"{id} cannot be waived: a pass needs proof of EFA and right results.",
                "Leave it out, and mend its cause.",
            )
        if id not in (known := {*waivable_ids(), *also}):
            near = get_close_matches(id[:100], known, n=1)
            raise UsageError(
                f"--waive {id[:60]!r} is not the id of a finding that can be waived.",
                f"Did you mean {near[0]}?" if near else "A report gives each finding's id.",
            )
    return ids


def waive(finding: Finding, waived: Collection[str]) -> Finding:
    """The finding, as a warning that blames nobody if it is waived."""
    if finding.id not in waived or finding.id in NEVER_WAIVED or finding.severity == "info":
        return finding
    return replace(finding, severity="warning", blames=False, unproven=False, waived=True)


def unused_waivers(findings: Iterable[Finding], waived: Sequence[str]) -> list[Finding]:
    """A note on the waivers that nothing needed."""
    used = {finding.id for finding in findings} | set(_BASELINE_IDS)
    unused = [id for id in waived if id not in used]
    summary = f"Nothing was found for --waive {', '.join(unused)}."
    return [Finding(id="waiver-unused", severity="info", summary=summary)] if unused else []
