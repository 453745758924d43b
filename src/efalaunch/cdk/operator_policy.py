"""What a person or a pipeline needs in order to run clusters, and no more.

IAM judges a request once for each resource that it involves. A tag condition is therefore put only
on the resources that carry the tag; the others in the same request have statements of their own.
"""

from collections.abc import Sequence
from typing import Any

from aws_cdk import Aws
from aws_cdk import aws_iam as iam
from constructs import Construct

from efalaunch.cdk.nag import accept
from efalaunch.cdk.node_role import NodeRole
from efalaunch.model.stacks import STACK
from efalaunch.model.tags import CLUSTER_ID

Statement = dict[str, Any]

#: These take no resource ARN.
_READS = """
    ec2:DescribeAddresses ec2:DescribeAvailabilityZones ec2:DescribeCapacityBlockOfferings
    ec2:DescribeCapacityReservations ec2:DescribeImages ec2:DescribeInstanceConnectEndpoints
    ec2:DescribeInstanceStatus ec2:DescribeInstanceTopology
    ec2:DescribeInstanceTypeOfferings ec2:DescribeInstanceTypes ec2:DescribeInstances
    ec2:DescribeKeyPairs ec2:DescribeNetworkInterfaces ec2:DescribePlacementGroups
    ec2:DescribeRouteTables ec2:DescribeSecurityGroups ec2:DescribeSpotPriceHistory
    ec2:DescribeSubnets ec2:DescribeVolumes ec2:DescribeVpcEndpoints ec2:DescribeVpcs
    pricing:GetProducts servicequotas:GetAWSDefaultServiceQuota servicequotas:GetServiceQuota
"""
_CREATES = "ec2:AllocateAddress ec2:CreateSecurityGroup ec2:ImportKeyPair ec2:RunInstances"
#: With the two reads that show secrets: user data and the console.
_CHANGES = """
    ec2:AssociateAddress ec2:AuthorizeSecurityGroupIngress ec2:CreateTags ec2:DeleteKeyPair
    ec2:DeleteNetworkInterface ec2:DeleteSecurityGroup ec2:DeleteTags ec2:DeleteVolume
    ec2:DescribeInstanceAttribute ec2:DisassociateAddress ec2:GetConsoleOutput
    ec2:ModifyInstanceAttribute ec2:RebootInstances ec2:ReleaseAddress ec2:ReportInstanceStatus
    ec2:RevokeSecurityGroupEgress ec2:TerminateInstances
"""


class OperatorPolicy(Construct):
    """A managed policy for every command but `infra deploy` and `infra destroy`, in one region.

    It may pass to nodes the roles in `node_roles` and `node_role_arns`.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        node_roles: Sequence[NodeRole | iam.IRole] = (),
        node_role_arns: Sequence[str] = (),
    ) -> None:
        super().__init__(scope, id)
        roles = [given.role if isinstance(given, NodeRole) else given for given in node_roles]
        node_role_arns = [*node_role_arns, *(role.role_arn for role in roles)]
        if not node_role_arns:
            raise ValueError("Give OperatorPolicy node_roles or node_role_arns.")
        # Each group of statements, under the reason for its wildcards.
        groups = {
            "Describing takes no ARN, and stack ids and image names are not ours to choose.": (
                _reading()
            ),
            "New resources have no id yet, and the user may bring an image, subnet or group.": (
                _creating(node_role_arns)
            ),
            "Ids differ with each cluster, so the cluster tag is what confines these.": _changing(),
            "Node, session and endpoint ids are only known at run time.": _connecting(),
        }
        statements = [statement for group in groups.values() for statement in group]
        self.policy = iam.CfnManagedPolicy(
            self,
            "Resource",
            # CloudFormation replaces a policy whose description changes, and its ARN with it.
            description="Launch, verify and remove efalaunch clusters",
            policy_document={"Version": "2012-10-17", "Statement": statements},
        )
        #: `policy`, as `add_managed_policy` takes it.
        self.managed_policy = iam.ManagedPolicy.from_managed_policy_arn(
            self, "Imported", self.policy.ref
        )
        for reason, group in groups.items():
            for arn in sorted({arn for s in group for arn in s.get("Resource", ()) if "*" in arn}):
                accept(self.policy, f"IAM5[Resource::{arn}]", reason)


def _reading() -> list[Statement]:
    return [
        _allow("Read", _READS, ["*"]),
        _allow(
            "ReadStack",
            "cloudformation:DescribeStackEvents cloudformation:DescribeStacks",
            [_arn("cloudformation", f"stack/{STACK}/*")],
        ),
        _allow(
            "FindImage",
            "ssm:GetParameters",
            [_arn("ssm", "parameter/aws/service/deeplearning/*", account="")],
        ),
    ]


def _creating(node_role_arns: Sequence[str]) -> list[Statement]:
    tagged = {f"aws:RequestTag/{CLUSTER_ID}": "false"}
    return [
        _allow(
            "CreateTagged",
            _CREATES,
            _ec2("elastic-ip instance key-pair network-interface security-group volume"),
            Null=tagged,
        ),
        _allow("CreateGroupInVpc", "ec2:CreateSecurityGroup", _ec2("vpc", account="*")),
        _allow(
            "LaunchWith",
            "ec2:RunInstances",
            [
                # Another account can own and share these.
                *_ec2("capacity-reservation placement-group security-group subnet", account="*"),
                *_ec2("image snapshot", account=""),
                *_ec2("key-pair spot-instances-request"),
            ],
        ),
        _allow(
            "TagOnCreation",
            "ec2:CreateTags",
            _ec2("*"),
            StringEquals={"ec2:CreateAction": _CREATES.replace("ec2:", "").split()},
        ),
        _allow(
            "PassNodeRole",
            "iam:PassRole",
            node_role_arns,
            StringLike={"iam:PassedToService": "ec2.amazonaws.com*"},
        ),
        _allow(
            "FirstUseOfSpot",
            "iam:CreateServiceLinkedRole",
            [_arn("iam", "role/aws-service-role/spot.amazonaws.com/*", region="")],
            StringEquals={"iam:AWSServiceName": "spot.amazonaws.com"},
        ),
    ]


def _changing() -> list[Statement]:
    return [
        _allow(
            "ChangeOurs",
            _CHANGES,
            # The tag confines these. Naming each kind would take 350 of IAM's 6,144 characters.
            _ec2("*"),
            Null={f"aws:ResourceTag/{CLUSTER_ID}": "false"},
        ),
        # The group is judged above; the new rule is a resource too, and has no tags.
        _allow("AddRule", "ec2:AuthorizeSecurityGroupIngress", _ec2("security-group-rule")),
        # Termination may dissolve the association first. It then names no address or interface,
        # hence no tag, and teardown must hear that it is gone, not that it is denied.
        {
            "Sid": "RemoveWhatIsGone",
            "Effect": "Allow",
            "Action": ["ec2:DisassociateAddress"],
            "NotResource": [
                _arn("ec2", f"{kind}/*", region="*", account="*")
                for kind in ("elastic-ip", "network-interface")
            ],
        },
    ]


def _connecting() -> list[Statement]:
    sessions = [_arn("ssm", "session/*")]
    return [
        _allow(
            "SessionToOurs",
            "ssm:StartSession",
            _ec2("instance"),
            StringLike={f"ssm:resourceTag/{CLUSTER_ID}": "*"},
        ),
        _allow(
            "SessionForSsh",
            "ssm:StartSession",
            [_arn("ssm", "document/AWS-StartSSHSession", account="*")],
        ),
        _allow("SessionChannel", "ssmmessages:OpenDataChannel", sessions),
        _allow(
            "OwnSession",
            "ssm:ResumeSession ssm:TerminateSession",
            sessions,
            StringLike={"ssm:resourceTag/aws:ssmmessages:session-id": "${aws:userid}*"},
        ),
        _allow(
            "Tunnel",
            "ec2-instance-connect:OpenTunnel",
            _ec2("instance-connect-endpoint"),
            NumericEquals={"ec2-instance-connect:remotePort": "22"},
        ),
    ]


def _allow(sid: str, actions: str, resources: Sequence[str], **condition: Any) -> Statement:
    statement = {"Sid": sid, "Effect": "Allow", "Action": actions.split(), "Resource": [*resources]}
    return {**statement, "Condition": condition} if condition else statement


def _arn(
    service: str, resource: str, *, region: str = Aws.REGION, account: str = Aws.ACCOUNT_ID
) -> str:
    return f"arn:{Aws.PARTITION}:{service}:{region}:{account}:{resource}"


def _ec2(kinds: str, *, account: str = Aws.ACCOUNT_ID) -> list[str]:
    return [_arn("ec2", f"{kind}/*", account=account) for kind in kinds.split()]
