"""A user's CDK app that mixes `efalaunch.cdk` with ordinary constructs. Writes to ./cdk.out."""

from aws_cdk import App, CfnOutput, Stack
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam

from efalaunch.cdk import EfaNetwork, EfaSecurityGroup, NodeRole, OperatorPolicy

app = App(outdir="cdk.out")
image = ec2.MachineImage.latest_amazon_linux2023()

ours = Stack(app, "ours")
network = EfaNetwork(ours, "Network", nat=True)
nodes = NodeRole(ours, "Nodes")
login = ec2.Instance(
    ours, "Login", vpc=network.vpc, instance_type=ec2.InstanceType("t3.micro"), machine_image=image
)
login.node.add_dependency(network.vpc.select_subnets().internet_connectivity_established)
network.connections.allow_from(login, ec2.Port.tcp(22))
iam.Grant.add_to_principal(
    grantee=nodes, actions=["s3:GetObject"], resource_arns=["arn:aws:s3:::data/*"]
)
operator = OperatorPolicy(ours, "Operator", node_roles=[nodes, login.role])
iam.Role(
    ours, "Ci", assumed_by=iam.AccountRootPrincipal(), managed_policies=[operator.managed_policy]
)
ec2.LaunchTemplate(
    ours, "Node", security_group=network.security_group, instance_profile=nodes.instance_profile
)

storage = Stack(app, "storage")
files = ec2.SecurityGroup(storage, "Files", vpc=network.vpc, allow_all_outbound=False)
files.connections.allow_from(network, ec2.Port.tcp(988))

theirs = Stack(app, "theirs")
vpc = ec2.Vpc(theirs, "Vpc", nat_gateways=0)
group = EfaSecurityGroup(theirs, "Efa", vpc=vpc)
group.connections.allow_from(ec2.Peer.ipv4("10.8.0.0/16"), ec2.Port.tcp(22))
group.connections.allow_to(ec2.SecurityGroup(theirs, "Database", vpc=vpc), ec2.Port.tcp(5432))
CfnOutput(theirs, "Group", value=group.security_group_id)

app.synth()
