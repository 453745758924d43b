"""The operator policy allows each call in the launcher's source, and no other."""

import ast
import json
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import botocore.session
import pytest
from botocore import xform_name

import efalaunch
from tests.infra.templates import ACCOUNT, Resolved, zones

SOURCE = Path(efalaunch.__file__).parent
#: The attributes of `Aws` that are clients, and their services.
CLIENTS = {
    "cloudformation": "cloudformation",
    "ec2": "ec2",
    "pricing": "pricing",
    "quotas": "service-quotas",
    "ssm": "ssm",
    "sts": "sts",
}
ADMINISTRATION = {f"cloudformation:{verb}Stack" for verb in ("Create", "Update", "Delete")}
NEEDS_NO_PERMISSION = {"sts:GetCallerIdentity"}
#: IAM checks these too, though no client method has their name.
IMPLIED = {
    "ec2:CreateTags": "TagSpecifications",
    "ec2-instance-connect:OpenTunnel": "--connect eice",
    "iam:CreateServiceLinkedRole": "an account's first --spot",
    "iam:PassRole": "launching with an instance profile",
    "ssm:ResumeSession": "the Session Manager plugin",
    "ssmmessages:OpenDataChannel": "--connect ssm",
}
OURS = {"aws:ResourceTag/efalaunch:id": "abc"}
TAGGING = {"aws:RequestTag/efalaunch:id": "abc"}


def policy(**where):
    [managed] = Resolved(**where, **zones(1)).of_type("AWS::IAM::ManagedPolicy").values()
    return managed["PolicyDocument"]


STATEMENTS = policy()["Statement"]


@cache
def actions_by_method(client):
    service = CLIENTS[client]
    names = botocore.session.get_session().get_service_model(service).operation_names
    return {xform_name(name): f"{service.replace('-', '')}:{name}" for name in names}


def actions_in(source):
    """Each `<x>.<client>.<operation>`, called or passed on, and each paginator."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(
                func=ast.Attribute(ast.Attribute(attr=client), "get_paginator" | "get_waiter"),
                args=[name],
            ) if client in CLIENTS:
                yield actions_by_method(client)[ast.literal_eval(name)]
            case ast.Attribute(ast.Attribute(attr=client), method) if client in CLIENTS:
                if method in actions_by_method(client):
                    yield actions_by_method(client)[method]


def product_files():
    paths = SOURCE.rglob("*.py")
    return [path for path in paths if path.relative_to(SOURCE).parts[0] not in ("cdk", "sim")]


def allowed(action, resource, context=None):
    """IAM's decision for one resource of a request."""

    def holds(operator, key, wanted):
        value = (context or {}).get(key)
        if operator == "Null":
            return (value is None) == (wanted == "true")
        patterns = wanted if isinstance(wanted, list) else [wanted]
        test = fnmatchcase if operator == "StringLike" else str.__eq__
        return value is not None and any(test(value, pattern) for pattern in patterns)

    return any(
        action in s["Action"]
        and any(fnmatchcase(resource, p) for p in s.get("Resource", ["*"]))
        and not any(fnmatchcase(resource, p) for p in s.get("NotResource", []))
        and all(holds(op, *c) for op, cs in s.get("Condition", {}).items() for c in cs.items())
        for s in STATEMENTS
    )


def ec2(kind, account=ACCOUNT, region="us-east-1"):
    return f"arn:aws:ec2:{region}:{account}:{kind}/x-0123"


def test_the_policy_grants_exactly_what_the_launcher_calls():
    called = {action for path in product_files() for action in actions_in(path.read_text("utf-8"))}
    granted = {action for statement in STATEMENTS for action in statement["Action"]}
    assert granted == (called - ADMINISTRATION - NEEDS_NO_PERMISSION) | set(IMPLIED)


def test_a_new_call_would_be_seen():
    source = "aws.once.ec2.delete_vpc(VpcId=v); self.aws.ssm.get_paginator('list_commands')"
    assert set(actions_in(source)) == {"ec2:DeleteVpc", "ssm:ListCommands"}


def test_no_client_is_kept_under_a_name_whose_calls_would_not_be_seen():
    for path in set(product_files()) - {SOURCE / "aws" / "session.py"}:
        named_well = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Assign([ast.Attribute(attr=name)], value) if name in CLIENTS:
                    named_well.add(value)
                case (
                    ast.Call(func=ast.Attribute(attr="client" | "create_client"))
                    | ast.Assign(value=ast.Attribute(attr="ec2" | "ssm" | "cloudformation"))
                ):
                    assert node in named_well, f"{path}:{node.lineno}: use <x>.<client>.<operation>"


def test_the_policy_fits_the_limit_even_with_the_longest_names():
    document = policy(region="ap-southeast-10", partition="aws-us-gov")
    role_arn = len(f"arn:aws-us-gov:iam::{ACCOUNT}:role/") + 64
    assert len(json.dumps(document, separators=(",", ":"))) + role_arn <= 6144


@pytest.mark.parametrize(
    ("action", "resource", "context"),
    [
        *(("RunInstances", ec2(k), TAGGING) for k in ("instance", "volume", "network-interface")),
        # The request's tags are not in the context of what it only refers to.
        *(("RunInstances", ec2(k), {}) for k in ("key-pair", "spot-instances-request")),
        *(
            ("RunInstances", ec2(kind, account), {})
            for kind in ("subnet", "security-group", "placement-group", "capacity-reservation")
            for account in (ACCOUNT, "999999999999")
        ),
        ("RunInstances", ec2("image", account=""), {}),
        ("ImportKeyPair", ec2("key-pair"), TAGGING),
        ("AllocateAddress", ec2("elastic-ip"), TAGGING),
        ("CreateSecurityGroup", ec2("security-group"), TAGGING),
        ("CreateSecurityGroup", ec2("vpc"), {}),
        ("CreateTags", ec2("spot-instances-request"), {"ec2:CreateAction": "RunInstances"}),
        ("CreateTags", ec2("elastic-ip"), {"ec2:CreateAction": "AllocateAddress"}),
        ("CreateTags", ec2("key-pair"), {"ec2:CreateAction": "ImportKeyPair"}),
        ("CreateTags", ec2("security-group"), {"ec2:CreateAction": "CreateSecurityGroup"}),
        ("AuthorizeSecurityGroupIngress", ec2("security-group-rule"), {}),
        ("DisassociateAddress", f"arn:aws:ec2:us-east-1:{ACCOUNT}:*/*", {}),
    ],
)
def test_each_resource_of_a_request_is_allowed(action, resource, context):
    assert allowed(f"ec2:{action}", resource, context)


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        ("AssociateAddress", "elastic-ip"),
        ("AssociateAddress", "instance"),
        ("AssociateAddress", "network-interface"),
        ("AuthorizeSecurityGroupIngress", "security-group"),
        ("CreateTags", "instance"),
        ("CreateTags", "key-pair"),
        ("CreateTags", "security-group"),
        ("DeleteKeyPair", "key-pair"),
        ("DeleteNetworkInterface", "network-interface"),
        ("DeleteSecurityGroup", "security-group"),
        ("DeleteTags", "instance"),
        ("DeleteVolume", "volume"),
        ("DescribeInstanceAttribute", "instance"),
        ("DisassociateAddress", "elastic-ip"),
        ("DisassociateAddress", "network-interface"),
        ("GetConsoleOutput", "instance"),
        ("ModifyInstanceAttribute", "instance"),
        ("RebootInstances", "instance"),
        ("ReleaseAddress", "elastic-ip"),
        ("ReportInstanceStatus", "instance"),
        ("TerminateInstances", "instance"),
    ],
)
def test_only_what_has_the_cluster_tag_can_be_changed(action, kind):
    assert allowed(f"ec2:{action}", ec2(kind), OURS)
    assert not allowed(f"ec2:{action}", ec2(kind), TAGGING)
    assert not allowed(f"ec2:{action}", ec2(kind, region="eu-west-1"), OURS)


def test_nothing_untagged_can_be_launched_and_no_other_role_passed():
    to_ec2 = {"iam:PassedToService": "ec2.amazonaws.com"}
    assert not allowed("ec2:RunInstances", ec2("instance"))
    assert allowed("iam:PassRole", "NodeRole", to_ec2)
    assert not allowed("iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/Admin", to_ec2)


def test_a_session_opens_only_to_a_node():
    assert allowed("ssm:StartSession", ec2("instance"), {"ssm:resourceTag/efalaunch:id": "abc"})
    assert allowed("ssm:StartSession", "arn:aws:ssm:us-east-1::document/AWS-StartSSHSession")
    assert not allowed("ssm:StartSession", ec2("instance"))
