"""The cluster's one public address: which node holds it, and who may use it."""

import ipaddress
from collections.abc import Collection
from dataclasses import replace

from efalaunch.aws import access as calls
from efalaunch.aws.resources import admit_ssh, associate_address
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.caller import caller_cidr
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions


def ensure_address(aws: Aws, cluster: Cluster, avoid: Collection[str] = ()) -> Cluster:
    """See that a running node, not one named in `avoid`, holds the Elastic IP if there is one."""
    live = [node for node in cluster.nodes if node.state == "running" and node.name not in avoid]
    if cluster.route != "public" or not live or any(node.public_address for node in live):
        return cluster
    address = point_address(aws, cluster, live[0])
    return replace(
        cluster,
        nodes=tuple(
            replace(node, public_address=address if node is live[0] else None)
            for node in cluster.nodes
        ),
    )


def point_address(aws: Aws, cluster: Cluster, node: Node) -> str:
    """Give the Elastic IP to this node, and return it."""
    address = calls.find_elastic_ip(aws, cluster.id)
    if address is None or node.primary_interface_id is None:
        raise UsageError(
            f"The cluster {cluster.name} has no Elastic IP.",
            "Reach it with --connect private, ssm or eice.",
        )
    associate_address(aws, address.allocation_id, node.primary_interface_id)
    return address.address


def allow_caller(aws: Aws, cluster: Cluster, access: AccessOptions) -> tuple[str, bool]:
    """Admit the caller's address to SSH. Returns it, and whether the rule is new."""
    if cluster.ssh_group_id is None:
        raise UsageError(
            f"The cluster {cluster.name} has no security group of its own to add you to.",
            f"Its route is {cluster.route}; check the groups that it was launched with.",
        )
    if cluster.route != "public" and access.ssh_cidr is None:
        raise UsageError(
            f"The cluster {cluster.name} is not reached from your public address.",
            "Give --ssh-cidr with the private range from which SSH comes.",
        )
    cidr, group_id = caller_cidr(access), cluster.ssh_group_id
    ports = calls.ssh_ports(access.ssh_port)
    closed = [port for port in ports if cidr not in calls.admitted_cidrs(aws, group_id, port)]
    if closed:
        admit_ssh(aws, group_id, closed, [cidr])
    return cidr, bool(closed)


def shut_out(aws: Aws, cluster: Cluster, access: AccessOptions) -> str | None:
    """The caller's address, if the cluster's group admits no part of it."""
    if cluster.ssh_group_id is None:
        return None
    caller = ipaddress.IPv4Network(caller_cidr(access))
    ranges = calls.admitted_cidrs(aws, cluster.ssh_group_id, access.ssh_port or calls.SSH_PORT)
    return None if any(caller.overlaps(ipaddress.IPv4Network(r)) for r in ranges) else str(caller)
