"""The hosts that a cluster has given back, known by their GPUs, since EC2 can return one.

The list is in tags on the cluster's own security group, which outlives every node. Each tag is
`1 NAME/DIGEST.DIGEST/CAUSE ...`. A digest stands for a GPU's UUID, and two are kept so that the
host is still known with one GPU missing.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efalaunch.aws.errors import translated
from efalaunch.aws.resources import find_resources
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.errors import UsageError
from efalaunch.model import tags
from efalaunch.model.record import RunRecord
from efalaunch.report.folder import replacing

NEXT_NODE = tags.PREFIX + "next-node"
#: The group may have 40 of its 50 tags already.
_KEYS = tuple(f"{tags.PREFIX}retired-{number}" for number in range(8))
_VERSION = "1"
_MAX_TAG_VALUE = 256
_HOST = re.compile(r"([\w-]+)/([0-9a-f.]+)/([a-z0-9-]*)")
_FILE_VERSION = 1


@dataclass(frozen=True)
class Host:
    """The machine under a node that was ended."""

    node: str
    digests: tuple[str, ...]
    #: The id of the first finding against it, if there was one.
    cause: str = ""

    @classmethod
    def of(cls, node: str, uuids: Sequence[str], cause: str = "") -> "Host":
        """From its GPUs' UUIDs."""
        return cls(node, tuple(map(_digest, uuids[:2])), cause)

    def has(self, uuids: Iterable[str]) -> bool:
        """Whether any of these GPUs is its own."""
        return not set(self.digests).isdisjoint(map(_digest, uuids))


@dataclass(frozen=True)
class Retired:
    """What is on record of the nodes that repairs have ended."""

    #: Oldest first.
    hosts: tuple[Host, ...] = ()
    #: Every number below this has been a node's.
    next_number: int = 0
    group_id: str | None = None


def _digest(uuid: str) -> str:
    return hashlib.sha256(uuid.encode()).hexdigest()[:10]


def format_hosts(hosts: Sequence[Host]) -> dict[str, str]:
    """The tags for as many as fit, the newest in the first tag."""
    values = [_VERSION]
    for host in reversed(hosts):
        word = f" {host.node}/{'.'.join(host.digests)}/{host.cause}"
        if len(values[-1] + word) > _MAX_TAG_VALUE:
            values.append(_VERSION)
        values[-1] += word
    return dict(zip(_KEYS, values, strict=False))


def parse_hosts(found: Mapping[str, str]) -> tuple[Host, ...]:
    """What cannot be read is left out."""
    values = [found.get(key, "").split(" ") for key in _KEYS]
    words = [word for version, *rest in values if version == _VERSION for word in rest]
    matches = filter(None, map(_HOST.fullmatch, reversed(words)))
    return tuple(Host(match[1], tuple(match[2].split(".")), match[3]) for match in matches)


def read_retired(aws: Aws, cluster_id: str) -> Retired:
    """The record, which is empty for a cluster that has had no repair."""
    for group in find_resources(aws, "security-group", cluster_id):
        number = re.fullmatch("[0-9]{1,6}", group.tags.get(NEXT_NODE, ""))
        return Retired(parse_hosts(group.tags), int(number[0]) if number else 0, group.id)
    return Retired()


def add_retired(aws: Aws, before: Retired, hosts: Iterable[Host], next_number: int) -> Retired:
    """Add to the record. The caller holds the cluster's lock."""
    by_node = {host.node: host for host in (*before.hosts, *hosts) if host.digests}
    after = Retired(tuple(by_node.values()), next_number, before.group_id)
    values = {NEXT_NODE: str(next_number), **format_hosts(after.hosts)}
    if before.group_id:
        with translated("recording the nodes that leave"):
            aws.ec2.create_tags(
                Resources=[before.group_id],
                Tags=[{"Key": key, "Value": value} for key, value in values.items()],
            )
    return after


def _gpu_file(cluster_id: str) -> Path:
    return cluster_dir(cluster_id) / "gpus.json"


def remember_gpus(cluster_id: str, record: RunRecord) -> None:
    """Note each node's GPUs on this machine, for a day when the node no longer answers."""
    seen = {n.instance_id: [gpu.uuid for gpu in n.gpus] for n in record.nodes if n.gpus}
    document = {"format": _FILE_VERSION, "gpus": {**remembered_gpus(cluster_id), **seen}}
    with suppress(UsageError), replacing(_gpu_file(cluster_id)) as file:
        file.write(json.dumps(document).encode())


def remembered_gpus(cluster_id: str) -> dict[Any, list[str]]:
    """GPU UUIDs by instance id, from the runs on this machine."""
    with suppress(OSError, UsageError, ValueError, LookupError, TypeError, AttributeError):
        document = json.loads(_gpu_file(cluster_id).read_bytes())
        if document["format"] == _FILE_VERSION:
            return {id: list(map(str, uuids)) for id, uuids in document["gpus"].items()}
    return {}
