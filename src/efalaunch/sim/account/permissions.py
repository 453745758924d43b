"""The permissions that each request needs, for `--operator-policy`."""

from collections.abc import Iterator

from efalaunch.sim.account.ec2.resources import KINDS, is_visible, kind_of
from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.identity import CALLER_ARN, CALLER_ID
from efalaunch.sim.account.policy import Need, allows
from efalaunch.sim.account.state import ACCOUNT_ID, Region
from efalaunch.sim.account.wire import Json

_POLICY_OUTPUT = "OperatorPolicyArn"
#: The resource types that each action makes.
_MAKES = {
    "RunInstances": ("instance", "network-interface", "volume"),
    "AllocateAddress": ("elastic-ip",),
    "CreateKeyPair": ("key-pair",),
    "ImportKeyPair": ("key-pair",),
    "CreateSecurityGroup": ("security-group",),
}
#: The parameters that hold ids, and those that hold other such parameters.
_ID_KEYS = {"Resources", "Instances", "Groups", "SecurityGroupIds"} | {
    kind.id_key + plural for kind in KINDS.values() for plural in ("", "s")
}
_NESTED_KEYS = {
    "NetworkInterfaces", "Placement", "CapacityReservationSpecification",
    "CapacityReservationTarget",
}  # fmt: skip


def denial(action: str, resource: str) -> RefusalError:
    """How each service refuses a caller who lacks a permission."""
    message = f"User: {CALLER_ARN} is not authorized to perform: {action} on resource: {resource}"
    service = action.partition(":")[0]
    if service == "ec2":
        message = f"You are not authorized to perform this operation. {message}"
        return RefusalError("UnauthorizedOperation", message, 403)
    if service in ("cloudformation", "iam", "sts"):
        return RefusalError("AccessDenied", message, 403)
    return RefusalError("AccessDeniedException", message)


def require_operator(region: Region, action: str, params: Json) -> None:
    """Refuse what the region's operator policy does not allow. Until it exists, allow all."""
    outputs = (output for stack in region.all("stack") for output in stack.get("Outputs") or ())
    arn = next((o["OutputValue"] for o in outputs if o["OutputKey"] == _POLICY_OUTPUT), "")
    if arn not in region.account.iam:
        return
    for need in _needs(region, action, params):
        context = {"aws:userid": CALLER_ID, "aws:RequestedRegion": region.name, **need.context}
        whole = Need(need.action, need.resource, context)
        if not allows(region.account.iam[arn]["PolicyDocument"], whole):
            refusal = denial(action, need.resource)
            raise RefusalError(
                refusal.code, refusal.message.replace(action, need.action), refusal.status
            )


def _needs(region: Region, action: str, params: Json) -> list[Need]:
    service, name = action.split(":")
    if action == "sts:GetCallerIdentity":
        return []
    if service == "ec2" and (
        name == "DescribeInstanceAttribute" or not name.startswith("Describe")
    ):
        return list(_ec2_needs(region, action, params)) or [Need(action, region.arn("ec2", "*/*"))]
    if service == "ssm":
        return list(_ssm_needs(region, action, params)) or [Need(action, "*")]
    if service == "cloudformation" and (stack := params.get("StackName")):
        return [Need(action, stack if ":" in stack else region.arn(service, f"stack/{stack}/*"))]
    return [Need(action, "*")]


def _tag_keys(prefix: str, tags: list[Json]) -> dict[str, str]:
    return {f"{prefix}/{tag.get('Key')}": tag.get("Value", "") for tag in tags}


def _ids_in(params: Json) -> Iterator[str]:
    for key, value in params.items():
        for item in value if isinstance(value, list) else [value]:
            if key in _NESTED_KEYS:
                yield from _ids_in(item)
            elif key in _ID_KEYS:
                yield item


def _touched(region: Region, action: str, params: Json) -> list[str]:
    """The ids of the existing resources that a request names, by id or otherwise."""
    ids = list(_ids_in(params))
    if action not in ("ec2:CreateKeyPair", "ec2:ImportKeyPair"):
        ids += [
            k["KeyPairId"] for k in region.all("key-pair") if k["KeyName"] == params.get("KeyName")
        ]
    group = params.get("Placement", {}).get("GroupName")
    ids += [g["GroupId"] for g in region.all("placement-group") if g["GroupName"] == group]
    for address in region.all("elastic-ip"):
        if address["AssociationId"] == params.get("AssociationId", ""):
            ids += [address["AllocationId"], address["NetworkInterfaceId"]]
    return list(dict.fromkeys(ids))


def _ec2_needs(region: Region, action: str, params: Json) -> Iterator[Need]:
    name = action.removeprefix("ec2:")
    asked = {s.get("ResourceType"): s.get("Tags", []) for s in params.get("TagSpecifications", ())}
    for kind in dict.fromkeys((*_MAKES.get(name, ()), *asked)):
        arn, context = (
            region.arn("ec2", f"{kind}/*"),
            _tag_keys("aws:RequestTag", asked.get(kind, [])),
        )
        yield Need(action, arn, context)
        if kind in asked:
            yield Need("ec2:CreateTags", arn, context | {"ec2:CreateAction": name})
    for resource_id in _touched(region, action, params):
        kind = kind_of(resource_id) or ""
        require(kind, "InvalidID", f"The ID '{resource_id}' is not valid")
        # What is gone, or not yet visible, has no tags, so a policy that asks for one denies.
        resource = region.tables[kind].get(resource_id, {})
        resource = resource if is_visible(resource) else {}
        label = resource.get("KeyName") if kind == "key-pair" else None
        label = resource.get("GroupName") if kind == "placement-group" else label
        arn = region.arn("ec2", f"{kind}/{label or resource_id}")
        context = _tag_keys("aws:RequestTag", params.get("Tags", []))
        for prefix in ("aws:ResourceTag", "ec2:ResourceTag"):
            context |= _tag_keys(prefix, resource.get("Tags", []))
        yield Need(action, arn.replace(ACCOUNT_ID, "") if kind == "image" else arn, context)
    for given in params.get("IamInstanceProfile", {}).values():
        for role in _roles_of(region, given.rpartition("/")[2]):
            yield Need("iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"})


def _roles_of(region: Region, profile: str) -> list[str]:
    """A profile that no stack made is taken to hold a role of the same name."""
    iam = region.account.iam
    known = [
        iam[a]["Roles"] for a in iam if ":instance-profile/" in a and a.endswith(f"/{profile}")
    ]
    return [
        next(
            (arn for arn in iam if ":role/" in arn and arn.endswith(f"/{role}")),
            f"arn:aws:iam::{ACCOUNT_ID}:role/{role}",
        )
        for role in (known[0] if known else [profile])
    ]


def _ssm_needs(region: Region, action: str, params: Json) -> Iterator[Need]:
    public = f"arn:aws:ssm:{region.name}::"
    for name in filter(None, [params.get("Name"), params.get("Path"), *params.get("Names", ())]):
        owner = public if name.startswith("/aws/") else region.arn("ssm", "")
        yield Need(action, f"{owner}parameter/{name.lstrip('/')}")
    if target := params.get("Target"):
        tags = region.tables["instance"].get(target, {}).get("Tags", [])
        context = _tag_keys("ssm:resourceTag", tags) | _tag_keys("aws:ResourceTag", tags)
        yield Need(action, region.arn("ec2", f"instance/{target}"), context)
    if document := params.get("DocumentName"):
        yield Need(action, f"{public}document/{document}")
    if session := params.get("SessionId"):
        context = {"ssm:resourceTag/aws:ssmmessages:session-id": CALLER_ID}
        yield Need(action, region.arn("ssm", f"session/{session}"), context)
