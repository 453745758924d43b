"""Our stack beside a user's own, built from the `infra` names, both under cdk-nag."""

import sys

from aws_cdk import App, CfnOutput, Stack, Validations
from cdk_nag import AwsSolutionsChecks

from infra.network import EfaNetwork
from infra.node_role import NodeRole
from infra.operator_policy import OperatorPolicy
from infra.security_group import EfaSecurityGroup
from infra.stack import EfalaunchStack

app = App(outdir=sys.argv[1])
Validations.of(app).add_plugins(AwsSolutionsChecks(app))
EfalaunchStack(app)

own = Stack(app, "own")
network = EfaNetwork(own, "Network", zones=["us-east-2a", "us-east-2b"], nat=True)
CfnOutput(own, "Vpc", value=network.vpc.ref)
CfnOutput(own, "Group", value=network.security_group.group_id)
EfaSecurityGroup(own, "InExistingVpc", vpc_id="vpc-0123456789abcdef0")
OperatorPolicy(own, "Operator", node_role_arns=[NodeRole(own, "Node").role.role_arn])

app.synth()
