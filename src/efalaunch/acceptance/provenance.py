"""Whether a raw file belongs to the node and the job under which it is filed.

Each function gives the reason why it does not, or "". A file's heading decides where it has one.
What the programs themselves printed is checked too, since not every run folder has headings.
"""

import re
from collections.abc import Collection, Iterable

from efalaunch.acceptance.roster import NodeEntry
from efalaunch.acceptance.store.raw import JobOutput, NodeLog, heading, heading_of, short_name
from efalaunch.checks.probe import NodeFacts
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list

_ELSEWHERE = "its first line names another run, node or test"
_UUID = re.compile(r"\(UUID: (GPU-[0-9a-f-]{36})\)")


def misplaced(nodes: Iterable[str], what: str, reason: str) -> Finding:
    """The finding for a file that does not belong where it is, and so proves nothing."""
    return Finding(
        id="evidence-misplaced",
        severity="warning",
        summary="A file in the run folder comes from another node, test or run.",
        remedy="Use the run folder as efalaunch wrote it, or test again.",
        nodes=tuple(nodes),
        evidence=(f"{what}: {reason}",),
        action="retest",
        unproven=True,
    )


def machine_of(facts: NodeFacts) -> tuple[str, ...] | None:
    """What tells one machine from another."""
    uuids = [gpu.uuid for gpu in facts.gpus]
    return (facts.toolchain.address or facts.toolchain.hostname, *uuids) if uuids else None


def probe_is_foreign(run_id: str | None, node: NodeEntry, text: str, facts: NodeFacts) -> str:
    """A probe has to name its node's instance."""
    if heading_of(text) not in (None, heading(run_id, node=node.name)):
        return _ELSEWHERE
    if node.instance_id and facts.instance_id not in (None, node.instance_id):
        return f"it describes {facts.instance_id}, not {node.instance_id}"
    return ""


def text_is_foreign(run_id: str | None, node: str, text: str, facts: NodeFacts | None) -> str:
    """Any other script's output may name no GPU that the probe did not find."""
    if text and heading_of(text) != (heading(run_id, node=node) if run_id else None):
        return _ELSEWHERE
    own = {gpu.uuid for gpu in facts.gpus} if facts else set()
    others = set(_UUID.findall(text)) - own
    return "it names another node's GPUs" if own and others else ""


def output_is_foreign(
    run_id: str | None, job: JobRecord, output: JobOutput, hostnames: Collection[str]
) -> str:
    """A job's ranks have to be on its own nodes. `hostnames` holds "" for one that is unknown."""
    if output.heading not in (None, heading(run_id, job=job.id)):
        return _ELSEWHERE
    strangers = {host for host, _ in output.processes} - set(map(short_name, hostnames))
    if strangers and all(hostnames):
        return f"it lists ranks on {name_list(sorted(strangers))}"
    return ""


def log_is_foreign(
    run_id: str | None, job: JobRecord, node: str, hostname: str, log: NodeLog, output: JobOutput
) -> str:
    """A log's processes have to be on its node, and among those that the job's output lists."""
    if log.heading not in (None, heading(run_id, node=node, job=job.id)):
        return _ELSEWHERE
    strangers = {host for host, _ in log.processes} - {short_name(hostname)}
    if strangers and hostname:
        return f"it was written on {name_list(sorted(strangers))}"
    whole_list = len(output.processes) == len(job.nodes) * job.ranks_per_node
    if whole_list and not log.processes <= output.processes:
        return "its processes are not those that the test lists"
    return ""
