"""How CloudFormation makes each resource type, and undoes that."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from efalaunch.sim.account.actions import call
from efalaunch.sim.account.ec2.groups import rules_of
from efalaunch.sim.account.ec2.resources import remove
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import ACCOUNT_ID, Region
from efalaunch.sim.account.wire import Json


@dataclass
class Build:
    """The making of one resource."""

    region: Region
    #: A name for it, if its properties give none.
    name: str
    properties: Json
    #: Steps that delete it, the last first.
    undo: list[Callable[[], object]] = field(default_factory=list)

    def pick(self, *keys: str) -> Json:
        """Some of its properties."""
        return {key: self.properties.get(key) for key in keys}

    def flag(self, key: str, default: bool = False) -> bool:
        """A boolean property, which a template may spell as text."""
        return str(self.properties.get(key, default)).lower() == "true"

    def ec2(self, name: str, kind: str | None = None, /, **params: Any) -> Json:
        """Call EC2, tagging what is made if its `kind` is given."""
        if kind and (tags := self.properties.get("Tags")):
            params["TagSpecifications"] = [{"ResourceType": kind, "Tags": tags}]
        return call(self.region, "ec2", name, **params)

    def on_delete(self, name: str, /, **params: Any) -> None:
        """Call EC2 when the resource is deleted."""
        self.undo.append(lambda: call(self.region, "ec2", name, **params))

    def iam(self, made: str, unmade: str, key: dict[str, str], **fields: str) -> None:
        """Mirror an IAM call, and on deletion its opposite."""
        moto = self.region.account.moto
        moto.mirror_iam(made, **key, **fields)
        self.undo.append(lambda: moto.mirror_iam(unmade, **key))

    def register(self, kind: str, name: str) -> str:
        """Record an IAM resource for EC2 to find, and return its ARN."""
        arn = f"arn:aws:iam::{ACCOUNT_ID}:{kind}{self.properties.get('Path', '/')}{name}"
        self.region.account.iam[arn] = self.properties
        self.undo.append(lambda: self.region.account.iam.pop(arn, None))
        return arn


def _simple(noun: str, kind: str, *keys: str) -> Callable[[Build], Json]:
    """A type that is one Create call and one Delete call."""

    def make(build: Build) -> Json:
        made: Json = build.ec2(f"Create{noun}", kind, **build.pick(*keys))[noun]
        build.on_delete(f"Delete{noun}", **{f"{noun}Id": made[f"{noun}Id"]})
        return made | {"Ref": made[f"{noun}Id"], "Id": made[f"{noun}Id"]}

    return make


def _vpc(build: Build) -> Json:
    vpc = _simple("Vpc", "vpc", "CidrBlock")(build)
    for key, default in (("EnableDnsSupport", True), ("EnableDnsHostnames", False)):
        build.ec2(
            "ModifyVpcAttribute", VpcId=vpc["Ref"], **{key: {"Value": build.flag(key, default)}}
        )
    return vpc | {"DefaultSecurityGroup": vpc["default_group"]["GroupId"]}


def _vpc_block(build: Build) -> Json:
    made = build.ec2("AssociateVpcCidrBlock", **build.pick("VpcId", "CidrBlock"))
    association_id = made["CidrBlockAssociation"]["AssociationId"]
    build.on_delete("DisassociateVpcCidrBlock", AssociationId=association_id)
    return {"Ref": association_id}


def _subnet(build: Build) -> Json:
    keys = ("VpcId", "CidrBlock", "AvailabilityZone", "AvailabilityZoneId")
    subnet, public = _simple("Subnet", "subnet", *keys)(build), build.flag("MapPublicIpOnLaunch")
    build.ec2(
        "ModifySubnetAttribute", SubnetId=subnet["Ref"], MapPublicIpOnLaunch={"Value": public}
    )
    return subnet


def _gateway_attachment(build: Build) -> Json:
    link = build.pick("VpcId", "InternetGatewayId")
    build.ec2("AttachInternetGateway", **link)
    build.on_delete("DetachInternetGateway", **link)
    return {"Ref": f"IGW|{link['VpcId']}"}


def _route(build: Build) -> Json:
    key = build.pick("RouteTableId", "DestinationCidrBlock")
    build.ec2("CreateRoute", **key, **build.pick("GatewayId", "NatGatewayId", "TransitGatewayId"))
    build.on_delete("DeleteRoute", **key)
    return {"Ref": "|".join(key.values())}


def _route_table_association(build: Build) -> Json:
    made = build.ec2("AssociateRouteTable", **build.pick("RouteTableId", "SubnetId"))
    build.on_delete("DisassociateRouteTable", AssociationId=made["AssociationId"])
    return {"Ref": made["AssociationId"]}


def _elastic_ip(build: Build) -> Json:
    address = build.ec2("AllocateAddress", "elastic-ip")
    build.on_delete("ReleaseAddress", AllocationId=address["AllocationId"])
    return address | {"Ref": address["PublicIp"]}


def _vpc_endpoint(build: Build) -> Json:
    keys = ("VpcId", "ServiceName", "VpcEndpointType", "RouteTableIds", "SubnetIds")
    made = build.ec2("CreateVpcEndpoint", "vpc-endpoint", **build.pick(*keys))["VpcEndpoint"]
    build.on_delete("DeleteVpcEndpoints", VpcEndpointIds=[made["VpcEndpointId"]])
    return {"Ref": made["VpcEndpointId"], "Id": made["VpcEndpointId"]}


def _placement_group(build: Build) -> Json:
    strategy = build.properties.get("Strategy", "cluster")
    build.ec2("CreatePlacementGroup", "placement-group", GroupName=build.name, Strategy=strategy)
    build.on_delete("DeletePlacementGroup", GroupName=build.name)
    return {"Ref": build.name, "GroupName": build.name}


def _connect_endpoint(build: Build) -> Json:
    build.properties = build.properties | {"PreserveClientIp": build.flag("PreserveClientIp")}
    keys = ("SubnetId", "SecurityGroupIds", "PreserveClientIp")
    return _simple("InstanceConnectEndpoint", "instance-connect-endpoint", *keys)(build)


def _drop_allow_all(region: Region, group_id: str) -> None:
    for rule in rules_of(region, group_id, egress=True):
        if (rule["IpProtocol"], rule.get("CidrIpv4")) == ("-1", "0.0.0.0/0"):
            remove(region, "security-group-rule", rule)


def _add_rule(build: Build, direction: str, group_id: str, rule: Json) -> str:
    permission: Json = {key: int(rule[key]) for key in ("FromPort", "ToPort") if key in rule}
    about = {"Description": rule["Description"]} if "Description" in rule else {}
    for list_key, key, *names in (
        ("IpRanges", "CidrIp", "CidrIp"),
        ("Ipv6Ranges", "CidrIpv6", "CidrIpv6"),
        ("PrefixListIds", "PrefixListId", "SourcePrefixListId", "DestinationPrefixListId"),
        ("UserIdGroupPairs", "GroupId", "SourceSecurityGroupId", "DestinationSecurityGroupId"),
    ):
        permission[list_key] = [{key: rule[name], **about} for name in names if name in rule]
    permissions = [permission | {"IpProtocol": rule["IpProtocol"]}]
    made = build.ec2(
        f"AuthorizeSecurityGroup{direction}", GroupId=group_id, IpPermissions=permissions
    )
    return str(made["SecurityGroupRules"][0]["SecurityGroupRuleId"])


def _security_group(build: Build) -> Json:
    given = build.properties
    about = {
        "GroupName": given.get("GroupName", build.name),
        "Description": given["GroupDescription"],
    }
    group = build.ec2("CreateSecurityGroup", "security-group", VpcId=given.get("VpcId"), **about)
    build.on_delete("DeleteSecurityGroup", GroupId=group["GroupId"])
    if given.get("SecurityGroupEgress"):
        _drop_allow_all(build.region, group["GroupId"])
    for direction in ("Ingress", "Egress"):
        for rule in given.get(f"SecurityGroup{direction}", ()):
            _add_rule(build, direction, group["GroupId"], rule)
    return group | {"Ref": group["GroupId"]}


def _standalone_rule(direction: str) -> Callable[[Build], Json]:
    def make(build: Build) -> Json:
        group_id, tables = build.properties["GroupId"], build.region.tables
        if direction == "Egress":
            # The real provider does this too, even to a rule that the template itself made.
            _drop_allow_all(build.region, group_id)
        rule_id = _add_rule(build, direction, group_id, build.properties)
        build.undo.append(lambda: tables["security-group-rule"].pop(rule_id, None))
        return {"Ref": rule_id, "Id": rule_id}

    return make


def _role(build: Build) -> Json:
    given = build.properties
    key = {"RoleName": given.get("RoleName", build.name[-64:])}
    trust = json.dumps(given["AssumeRolePolicyDocument"])
    build.iam(
        "CreateRole", "DeleteRole", key, AssumeRolePolicyDocument=trust, Path=given.get("Path", "/")
    )
    for arn in given.get("ManagedPolicyArns", ()):
        build.iam("AttachRolePolicy", "DetachRolePolicy", key | {"PolicyArn": arn})
    for policy in given.get("Policies", ()):
        _put_role_policy(build, key["RoleName"], policy)
    return {"Ref": key["RoleName"], "Arn": build.register("role", key["RoleName"])}


def _put_role_policy(build: Build, role: str, policy: Json) -> None:
    key = {"RoleName": role, "PolicyName": policy["PolicyName"]}
    build.iam(
        "PutRolePolicy",
        "DeleteRolePolicy",
        key,
        PolicyDocument=json.dumps(policy["PolicyDocument"]),
    )


def _inline_policy(build: Build) -> Json:
    for role in build.properties.get("Roles", ()):
        _put_role_policy(build, role, build.properties)
    return {"Ref": build.name}


def _instance_profile(build: Build) -> Json:
    name = build.properties.get("InstanceProfileName", build.name)
    key, path = {"InstanceProfileName": name}, build.properties.get("Path", "/")
    build.iam("CreateInstanceProfile", "DeleteInstanceProfile", key, Path=path)
    for role in build.properties["Roles"]:
        build.iam(
            "AddRoleToInstanceProfile", "RemoveRoleFromInstanceProfile", key | {"RoleName": role}
        )
    return {"Ref": name, "Arn": build.register("instance-profile", name)}


def _policy_text(document: Json) -> str:
    text = json.dumps(document, separators=(",", ":"))
    require(len(text) <= 6144, "LimitExceeded", "Cannot exceed quota for PolicySize: 6144")
    return text


def _managed_policy(build: Build) -> Json:
    given, moto = build.properties, build.region.account.moto
    name = given.get("ManagedPolicyName", build.name)
    document = _policy_text(given["PolicyDocument"])
    arn = build.register("policy", name)
    moto.mirror_iam(
        "CreatePolicy", PolicyName=name, PolicyDocument=document, Path=given.get("Path", "/")
    )
    build.undo.append(lambda: moto.mirror_iam("DeletePolicy", PolicyArn=arn))
    for role in given.get("Roles", ()):
        build.iam("AttachRolePolicy", "DetachRolePolicy", {"RoleName": role, "PolicyArn": arn})
    return {"Ref": arn, "PolicyArn": arn}


#: Each makes a resource and returns its `Ref` and its attributes.
PROVIDERS: dict[str, Callable[[Build], Json]] = {
    "AWS::CDK::Metadata": lambda build: {"Ref": build.name},
    "AWS::EC2::EIP": _elastic_ip,
    "AWS::EC2::InstanceConnectEndpoint": _connect_endpoint,
    "AWS::EC2::InternetGateway": _simple("InternetGateway", "internet-gateway"),
    "AWS::EC2::NatGateway": _simple("NatGateway", "natgateway", "SubnetId", "AllocationId"),
    "AWS::EC2::PlacementGroup": _placement_group,
    "AWS::EC2::Route": _route,
    "AWS::EC2::RouteTable": _simple("RouteTable", "route-table", "VpcId"),
    "AWS::EC2::SecurityGroup": _security_group,
    "AWS::EC2::SecurityGroupEgress": _standalone_rule("Egress"),
    "AWS::EC2::SecurityGroupIngress": _standalone_rule("Ingress"),
    "AWS::EC2::Subnet": _subnet,
    "AWS::EC2::SubnetRouteTableAssociation": _route_table_association,
    "AWS::EC2::VPC": _vpc,
    "AWS::EC2::VPCCidrBlock": _vpc_block,
    "AWS::EC2::VPCEndpoint": _vpc_endpoint,
    "AWS::EC2::VPCGatewayAttachment": _gateway_attachment,
    "AWS::IAM::InstanceProfile": _instance_profile,
    "AWS::IAM::ManagedPolicy": _managed_policy,
    "AWS::IAM::Policy": _inline_policy,
    "AWS::IAM::Role": _role,
}


def _change_role_policies(build: Build, policies: list[Json] | None) -> None:
    for old in build.properties.get("Policies") or ():
        key = {"RoleName": build.name, "PolicyName": old["PolicyName"]}
        build.region.account.moto.mirror_iam("DeleteRolePolicy", **key)
    for policy in policies or ():
        _put_role_policy(build, build.name, policy)


def _change_policy_document(build: Build, document: Json) -> None:
    build.region.account.moto.mirror_iam(
        "CreatePolicyVersion",
        PolicyArn=build.name,
        PolicyDocument=_policy_text(document),
        SetAsDefault="true",
    )


#: By type, the property that changes without replacement, and how. The build's name is the `Ref`.
IN_PLACE: dict[str, tuple[str, Callable[[Build, Any], None]]] = {
    "AWS::IAM::ManagedPolicy": ("PolicyDocument", _change_policy_document),
    "AWS::IAM::Role": ("Policies", _change_role_policies),
}
