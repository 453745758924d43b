"""The EC2 calls behind reaching a running cluster: consoles, the address, rules and deadlines."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from efalaunch.aws.clock import Clock
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags

SSH_PORT = 22
# EC2 allows 200 values in a filter.
_IDS_PER_CALL = 200


def ssh_ports(chosen: int | None) -> tuple[int, ...]:
    """The ports that a cluster's own group opens to each address that it admits."""
    return tuple(sorted({SSH_PORT, chosen or SSH_PORT}))


class Pace:
    """A token bucket, kept a little inside one of EC2's own."""

    def __init__(self, burst: int, per_second: float, clock: Clock) -> None:
        self._interval = 1 / per_second
        self._credit = burst * self._interval
        self._clock = clock
        self._next = float("-inf")
        self._lock = threading.Lock()

    def delay(self) -> float:
        """Take a token, and say how long to wait before using it."""
        with self._lock:
            now = self._clock.monotonic()
            self._next = max(self._next, now - self._credit) + self._interval
            return max(0.0, self._next - now)


@dataclass(frozen=True)
class ElasticIp:
    """A cluster's public address."""

    allocation_id: str
    address: str


def console_output(aws: Aws, instance_id: str, *, latest: bool) -> str:
    """The last 64 KB of the serial console, or else what was kept of it at the last boot."""
    try:
        with translated("reading a node's console"):
            answer = aws.ec2.get_console_output(InstanceId=instance_id, Latest=latest)
    except EfalaunchError as error:
        # A new id may be unknown for a moment, and only Nitro instances know `Latest`.
        if error_code(error) in ("InvalidInstanceID.NotFound", "UnsupportedOperation"):
            return ""
        raise
    return answer.get("Output") or ""


def find_elastic_ip(aws: Aws, cluster_id: str) -> ElasticIp | None:
    """The address that bears the cluster's tag."""
    with translated("looking up the Elastic IP"):
        found = aws.ec2.describe_addresses(
            Filters=[{"Name": f"tag:{tags.CLUSTER_ID}", "Values": [cluster_id]}]
        )["Addresses"]
    return ElasticIp(found[0]["AllocationId"], found[0]["PublicIp"]) if found else None


def admitted_cidrs(aws: Aws, group_id: str, port: int) -> list[str]:
    """The IPv4 ranges from which a security group lets TCP in to a port."""
    with translated("reading the cluster's security group"):
        groups = aws.ec2.describe_security_groups(GroupIds=[group_id])["SecurityGroups"]
    return [
        entry["CidrIp"]
        for group in groups
        for rule in group.get("IpPermissions", [])
        if rule["IpProtocol"] == "-1"
        or (rule["IpProtocol"] in ("tcp", "6") and rule["FromPort"] <= port <= rule["ToPort"])
        for entry in rule.get("IpRanges", [])
    ]


def set_shutdown_behavior(
    aws: Aws, instance_id: str, behavior: Literal["stop", "terminate"]
) -> None:
    """Choose what a shutdown from inside the instance does to it."""
    with translated("setting the shutdown behaviour"):
        aws.ec2.modify_instance_attribute(
            InstanceId=instance_id, InstanceInitiatedShutdownBehavior={"Value": behavior}
        )


def tag_deadline(aws: Aws, instance_ids: Sequence[str], deadline: datetime | None) -> None:
    """Record the deadline where `ls` reads it, or remove the record."""
    with translated("recording the deadline"):
        for start in range(0, len(instance_ids), _IDS_PER_CALL):
            batch = list(instance_ids[start : start + _IDS_PER_CALL])
            if deadline is None:
                aws.ec2.delete_tags(Resources=batch, Tags=[{"Key": tags.DEADLINE}])
            else:
                value = deadline.astimezone(UTC).isoformat(timespec="seconds")
                aws.ec2.create_tags(Resources=batch, Tags=[{"Key": tags.DEADLINE, "Value": value}])
