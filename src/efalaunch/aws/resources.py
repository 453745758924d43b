"""What a cluster has besides instances: making it, finding it by its tags, and removing it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from efalaunch.aws.calls import despite_lag, filters, making, tag_specifications, tags_of
from efalaunch.aws.created import Kind, seen_through
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.aws.zones import in_border_group
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model import tags

KINDS: tuple[Kind, ...] = ("address", "key-pair", "security-group", "network-interface", "volume")


@dataclass(frozen=True)
class Resource:
    """One thing of a cluster's."""

    kind: Kind
    id: str
    tags: Mapping[str, str] = field(default_factory=dict, compare=False)
    association_id: str | None = field(default=None, compare=False)
    #: An address's network border group.
    border_group: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.kind} {self.id}"


def _describe(aws: Aws, kind: Kind, conditions: list[Any]) -> tuple[str, Iterable[Any]]:
    """The name of the id's field, and the items. Attached things go with their instance."""
    if kind == "address":
        return "AllocationId", aws.ec2.describe_addresses(Filters=conditions)["Addresses"]
    if kind == "key-pair":
        return "KeyPairId", aws.ec2.describe_key_pairs(Filters=conditions)["KeyPairs"]
    if kind == "security-group":
        groups = aws.ec2.get_paginator("describe_security_groups").paginate(Filters=conditions)
        return "GroupId", groups.search("SecurityGroups")
    loose = conditions + filters({"status": "available"})
    if kind == "volume":
        volumes = aws.ec2.get_paginator("describe_volumes").paginate(Filters=loose)
        return "VolumeId", volumes.search("Volumes")
    interfaces = aws.ec2.get_paginator("describe_network_interfaces").paginate(Filters=loose)
    return "NetworkInterfaceId", interfaces.search("NetworkInterfaces")


def find_resources(aws: Aws, kind: Kind, cluster_id: str | None = None) -> list[Resource]:
    """Everything of one kind that has our tags: of one cluster, or of all."""
    wanted = {f"tag:{tags.CLUSTER_ID}": cluster_id} if cluster_id else {"tag-key": tags.CLUSTER_ID}
    with translated(f"looking for each {kind}"):
        id_field, items = _describe(aws, kind, filters(wanted))
        found = [
            Resource(
                kind,
                item[id_field],
                tags_of(item),
                item.get("AssociationId") or None,
                item.get("NetworkBorderGroup"),
            )
            for item in items
            if item
        ]
    # Checked again here, since what this returns gets deleted.
    return [r for r in found if (its := r.tags.get(tags.CLUSTER_ID)) and cluster_id in (None, its)]


def remove_resource(aws: Aws, resource: Resource) -> None:
    """Delete one thing, by id: a key pair's name may have passed to a newer cluster."""
    with translated(f"removing {resource}"):
        if resource.kind == "address":
            _disassociate(aws, resource)
            aws.ec2.release_address(
                AllocationId=resource.id, **in_border_group(_border_group_of(aws, resource))
            )
        elif resource.kind == "key-pair":
            aws.ec2.delete_key_pair(KeyPairId=resource.id)
        elif resource.kind == "security-group":
            aws.ec2.delete_security_group(GroupId=resource.id)
        elif resource.kind == "network-interface":
            aws.ec2.delete_network_interface(NetworkInterfaceId=resource.id)
        else:
            aws.ec2.delete_volume(VolumeId=resource.id)


def _border_group_of(aws: Aws, address: Resource) -> str | None:
    """Without it EC2 says that a Local Zone's address is not found, and goes on billing for it."""
    remembered = (made.border_groups.get(address.id) for made in list(aws.made.values()))
    return address.border_group or next(filter(None, remembered), None)


def _disassociate(aws: Aws, address: Resource) -> None:
    # Termination dissolves the association too, after which EC2 may call it missing or, under a
    # policy that asks for tags, deny the call. The release says whether it still stands.
    if address.association_id is not None:
        with suppress(aws.ec2.exceptions.ClientError):
            aws.ec2.disassociate_address(AssociationId=address.association_id)


def _make(aws: Aws, cluster_tags: Mapping[str, str], kind: Kind, call: Callable[[], str]) -> str:
    cluster_id = cluster_tags[tags.CLUSTER_ID]

    def make_and_record() -> str:
        with making(aws, cluster_id, f"making the {kind}"):
            id_ = call()
            aws.made[cluster_id].ids[id_] = kind
        return id_

    return seen_through(make_and_record)


def key_pair_tags(aws: Aws, name: str) -> dict[str, str] | None:
    """The tags of the key pair with this name; None if there is none."""
    with translated("looking for the key pair"):
        pairs = aws.ec2.describe_key_pairs(Filters=filters({"key-name": name}))["KeyPairs"]
    return tags_of(pairs[0]) if pairs else None


def claim_key_pair(aws: Aws, name: str, public_key: str, cluster_tags: Mapping[str, str]) -> bool:
    """Import the key, unless another launch holds the name. EC2 lets exactly one succeed."""
    try:
        _make(
            aws,
            cluster_tags,
            "key-pair",
            lambda: aws.ec2.import_key_pair(
                KeyName=name,
                PublicKeyMaterial=public_key.encode(),
                TagSpecifications=tag_specifications(cluster_tags, "key-pair"),
            )["KeyPairId"],
        )
    except UsageError as error:
        if error_code(error) != "InvalidKeyPair.Duplicate":
            raise
        # The SDK repeats a call whose reply was lost, so the duplicate may be our own.
        for _ in aws.clock.tries(10):
            if (holder := key_pair_tags(aws, name)) is not None:
                return holder.get(tags.CLUSTER_ID) == cluster_tags[tags.CLUSTER_ID]
        return False
    return True


def create_group(aws: Aws, name: str, vpc_id: str, cluster_tags: Mapping[str, str]) -> str:
    """Make the cluster's own security group, and give its id."""
    try:
        return _make(
            aws,
            cluster_tags,
            "security-group",
            lambda: aws.ec2.create_security_group(
                GroupName=name,
                Description="SSH to one efalaunch cluster",
                VpcId=vpc_id,
                TagSpecifications=tag_specifications(cluster_tags, "security-group"),
            )["GroupId"],
        )
    except UsageError as error:
        if error_code(error) == "InvalidGroup.Duplicate":  # Our own, from a lost reply.
            for _ in aws.clock.tries(30):
                for group in find_resources(aws, "security-group", cluster_tags[tags.CLUSTER_ID]):
                    return group.id
        raise


def admit_ssh(aws: Aws, group_id: str, ports: Sequence[int], sources: Sequence[str]) -> None:
    """Let SSH in from address ranges and security groups."""
    whom = {
        "IpRanges": [{"CidrIp": s} for s in sources if not s.startswith("sg-")],
        "UserIdGroupPairs": [{"GroupId": s} for s in sources if s.startswith("sg-")],
    }
    whom = {key: listed for key, listed in whom.items() if listed}
    rules: list[Any] = [{"IpProtocol": "tcp", "FromPort": p, "ToPort": p, **whom} for p in ports]
    try:
        despite_lag(
            aws,
            "admitting SSH",
            group_id,
            {"InvalidGroup.NotFound"},
            lambda: aws.ec2.authorize_security_group_ingress(GroupId=group_id, IpPermissions=rules),
        )
    except EfalaunchError as error:
        if error_code(error) != "InvalidPermission.Duplicate":
            raise


def close_egress(aws: Aws, group_id: str) -> None:
    """Drop the allow-all rules of a new group, which would undo the limits of those beside it."""
    # A call each: only a VPC with IPv6 has the second, and one missing rule fails a whole call.
    _revoke_egress(aws, group_id, {"IpRanges": [{"CidrIp": "0.0.0.0/0"}]})
    _revoke_egress(aws, group_id, {"Ipv6Ranges": [{"CidrIpv6": "::/0"}]})


def _revoke_egress(aws: Aws, group_id: str, whither: Mapping[str, Any]) -> None:
    rules: list[Any] = [{"IpProtocol": "-1", **whither}]
    try:
        despite_lag(
            aws,
            "closing the SSH group's way out",
            group_id,
            {"InvalidGroup.NotFound"},
            lambda: aws.ec2.revoke_security_group_egress(GroupId=group_id, IpPermissions=rules),
        )
    except EfalaunchError as error:
        if error_code(error) != "InvalidPermission.NotFound":
            raise


def allocate_address(
    aws: Aws, cluster_tags: Mapping[str, str], border_group: str | None = None
) -> tuple[str, str]:
    """Take an Elastic IP, by default from the region's pool: its allocation id, and the address."""
    addresses: list[str] = []
    repeated: list[bool] = []

    def allocate() -> str:
        answer = aws.ec2.allocate_address(
            Domain="vpc",
            TagSpecifications=tag_specifications(cluster_tags, "elastic-ip"),
            **in_border_group(border_group),
        )
        if border_group:
            made = aws.made[cluster_tags[tags.CLUSTER_ID]]
            made.border_groups[answer["AllocationId"]] = border_group
        addresses.append(answer["PublicIp"])
        repeated.append(answer["ResponseMetadata"].get("RetryAttempts", 0) > 0)
        return answer["AllocationId"]

    allocation_id = _make(aws, cluster_tags, "address", allocate)
    if any(repeated):  # The call takes no client token, so a lost reply leaves a second address.
        for address in find_resources(aws, "address", cluster_tags[tags.CLUSTER_ID]):
            if address.id != allocation_id:
                remove_resource(aws, address)
    return allocation_id, addresses[0]


def release_unused_address(aws: Aws, cluster_id: str, allocation_id: str) -> None:
    """Give back an address that this process has just allocated and never attached."""
    group = _border_group_of(aws, Resource("address", allocation_id))
    despite_lag(
        aws,
        "releasing the Elastic IP",
        allocation_id,
        {"InvalidAllocationID.NotFound"},
        lambda: aws.ec2.release_address(AllocationId=allocation_id, **in_border_group(group)),
    )
    del aws.made[cluster_id].ids[allocation_id]


def associate_address(aws: Aws, allocation_id: str, interface_id: str) -> None:
    """Point the address at an interface: an instance with several cannot be named itself."""
    despite_lag(
        aws,
        "attaching the Elastic IP",
        allocation_id,
        {
            "IncorrectInstanceState",
            "InvalidAllocationID.NotFound",
            "InvalidNetworkInterfaceID.NotFound",
        },
        lambda: aws.ec2.associate_address(
            AllocationId=allocation_id, NetworkInterfaceId=interface_id, AllowReassociation=True
        ),
    )
