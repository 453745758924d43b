"""The security group that EFA needs."""

from aws_cdk import aws_ec2 as ec2
from constructs import Construct

ALL_PROTOCOLS = "-1"
ANYWHERE = "0.0.0.0/0"


class EfaSecurityGroup(ec2.SecurityGroup):
    """All traffic in from itself and out to itself, with internet egress kept, in any VPC.

    EFA packets match only rules that name the group, so egress to 0.0.0.0/0 is not enough.
    A plain `ec2.SecurityGroup` cannot express that: it drops the self egress while all outbound
    traffic is allowed, and refuses an all-traffic internet rule otherwise.

    Give either `vpc` or `vpc_id`.
    """

    def __init__(
        self, scope: Construct, id: str, *, vpc: ec2.IVpc | None = None, vpc_id: str | None = None
    ) -> None:
        if vpc is None and vpc_id is not None:
            # A group reads only the id, but the CDK imports no VPC without a zone.
            vpc = ec2.Vpc.from_vpc_attributes(
                scope, f"{id}ImportedVpc", vpc_id=vpc_id, availability_zones=["unused"]
            )
        elif vpc is None or vpc_id is not None:
            raise ValueError("Give EfaSecurityGroup either vpc or vpc_id.")
        super().__init__(
            scope,
            id,
            vpc=vpc,
            description="EFA: all traffic within the group",
            allow_all_outbound=True,
            disable_inline_rules=True,
        )
        # The CDK's own internet rule makes way for the one below, which is created in order.
        for child in self.node.children:
            if isinstance(child, ec2.CfnSecurityGroupEgress):
                self.node.try_remove_child(child.node.id)
        self.group_id = self.security_group_id
        ec2.CfnSecurityGroupIngress(
            self,
            "SelfIngress",
            group_id=self.group_id,
            ip_protocol=ALL_PROTOCOLS,
            source_security_group_id=self.group_id,
            description="EFA from the group",
        )
        self_egress = ec2.CfnSecurityGroupEgress(
            self,
            "SelfEgress",
            group_id=self.group_id,
            ip_protocol=ALL_PROTOCOLS,
            destination_security_group_id=self.group_id,
            description="EFA to the group",
        )
        # Creating a standalone egress rule removes the allow-all rule, even an inline one
        # (aws/aws-cdk#987). So the internet rule stands alone too, and comes afterwards.
        ec2.CfnSecurityGroupEgress(
            self,
            "InternetEgress",
            group_id=self.group_id,
            ip_protocol=ALL_PROTOCOLS,
            cidr_ip=ANYWHERE,
            description="Out to the internet",
        ).node.add_dependency(self_egress)
