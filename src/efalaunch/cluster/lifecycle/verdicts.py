"""Keeping each node's last verdict in a tag on its instance.

The value is `VERSION HEALTH SINCE [CAUSE ...]`, such as `1 bad 2026-03-01T09:30:00Z xid`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import cast

from efalaunch.aws.instances import Instance, find_instances, set_tag
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.health import FROM_EC2, LastVerdict, NodeHealth
from efalaunch.model.record import NodeRecord, RunRecord
from efalaunch.util.text import name_list

#: A new node must not be given another's.
HEALTH_TAG = tags.PREFIX + "health"

_VERSION = "1"
_VALUE = re.compile(rf"{_VERSION} (good|bad|unknown) (\S+)((?: [a-z0-9-]+)*)")
#: A tag's value holds 256 characters.
_MOST_CAUSES = 6


def parse_verdict(value: str) -> LastVerdict:
    """A value that was edited, or that a later release wrote, is unknown."""
    if not (match := _VALUE.fullmatch(value)):
        return LastVerdict()
    try:
        since = datetime.fromisoformat(match[2]).astimezone(UTC)
    except (ValueError, OverflowError):
        return LastVerdict()
    return LastVerdict(cast(NodeHealth, match[1]), tuple(match[3].split()), since)


def verdicts_of(instances: Iterable[Instance]) -> dict[str, LastVerdict]:
    """By instance id."""
    return {each.id: parse_verdict(each.tags.get(HEALTH_TAG, "")) for each in instances}


def read_verdicts(aws: Aws, cluster: Cluster) -> dict[str, LastVerdict]:
    """By node name, for every node of the cluster."""
    return node_verdicts(cluster, find_instances(aws, {tags.CLUSTER_ID: cluster.id}))


def node_verdicts(cluster: Cluster, instances: Iterable[Instance]) -> dict[str, LastVerdict]:
    """By node name, from instances that have been read already."""
    kept = verdicts_of(instances)

    def verdict(node: Node) -> LastVerdict:
        last = kept.get(node.instance_id or "", LastVerdict())
        # A node that has stopped may start again on another host.
        return LastVerdict() if last.health == "good" and node.state != "running" else last

    return {node.name: verdict(node) for node in cluster.nodes}


def verdicts_from(
    nodes: Iterable[NodeRecord], findings: Iterable[Finding]
) -> dict[str, LastVerdict]:
    """What a run or a sweep found, by instance id. Replaced nodes are left out."""
    causes: dict[str, list[str]] = defaultdict(list)
    for finding in findings:
        for name in finding.nodes if finding.blames and finding.severity == "error" else ():
            causes[name].append(finding.id)
    return {
        node.instance_id: LastVerdict(node.status, tuple(causes[node.name]))
        for node in nodes
        if node.instance_id and node.status != "replaced"
    }


def next_verdict(
    kept: LastVerdict, found: LastVerdict, looked_for: Callable[[str], bool]
) -> LastVerdict:
    """A cause stands until a look that would have found it does not."""
    standing = {c for c in kept.causes if found.health == "unknown" or not looked_for(c)}
    causes = tuple(sorted({*standing, *found.causes}))[:_MOST_CAUSES]
    verdict = LastVerdict("bad" if causes else found.health, causes)
    return kept if verdict == replace(kept, since=None) else verdict


def write_verdicts(
    aws: Aws,
    kept: Mapping[str, LastVerdict],
    found: Mapping[str, LastVerdict],
    looked_for: Callable[[str, str], bool],
) -> list[Finding]:
    """Tag the instances whose verdict has changed, those with the same verdict together.

    Both mappings are by instance id, and `looked_for` takes an id and a cause. A refusal comes
    back as a warning.
    """
    now = aws.clock.now().astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    changes: dict[LastVerdict, list[str]] = defaultdict(list)
    for id in filter(kept.__contains__, found):
        if (verdict := next_verdict(kept[id], found[id], partial(looked_for, id))) != kept[id]:
            changes[verdict].append(id)
    try:
        # Bad nodes first, since they matter most if a later call fails.
        for verdict in sorted(changes, key=lambda verdict: verdict.health):
            value = " ".join((_VERSION, verdict.health, now, *verdict.causes))
            set_tag(aws, changes[verdict], HEALTH_TAG, value)
    except EfalaunchError as error:
        return [_not_kept(error)]
    return []


def record_verdicts(
    aws: Aws, cluster: Cluster, record: RunRecord, looked_for: Callable[[NodeRecord, str], bool]
) -> list[Finding]:
    """Keep what the tests found of each node that they covered. It gives warnings, never errors."""
    try:
        kept = verdicts_of(find_instances(aws, {tags.CLUSTER_ID: cluster.id}))
    except EfalaunchError as error:
        return [_not_kept(error)]
    found = verdicts_from(record.nodes, record.findings)
    nodes = {node.instance_id: node for node in record.nodes}
    warnings = write_verdicts(aws, kept, found, lambda id, cause: looked_for(nodes[id], cause))
    for id in filter(kept.__contains__, found):
        standing = next_verdict(kept[id], found[id], partial(looked_for, nodes[id])).causes
        if standing and found[id].health == "good":
            warnings.append(_failed_earlier(aws, cluster, nodes[id].name, standing))
    return warnings


def _failed_earlier(aws: Aws, cluster: Cluster, node: str, causes: Sequence[str]) -> Finding:
    health = aws.options.command("health", cluster.name)
    return Finding(
        id="failed-earlier",
        severity="warning",
        summary=f"The node is still on record as bad, for {name_list(causes)}, which these tests "
        "could not disprove.",
        remedy=f"Replace it, or run `{health}` once EC2 has withdrawn that."
        if FROM_EC2.issuperset(causes)
        else "Replace it, or verify the whole cluster with the level and flags that found that.",
        nodes=(node,),
    )


def _not_kept(error: EfalaunchError) -> Finding:
    return Finding(
        id="health-not-kept",
        severity="warning",
        summary="The nodes' verdicts could not be kept with the cluster, so `status`, "
        "`hostfile --good` and `replace --bad` may be out of date.",
        remedy=error.remedy or "Run `efalaunch health` to try again.",
        evidence=(error.message,),
    )
