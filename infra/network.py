"""`efalaunch.cdk.network`, with an `EfaNetwork` whose `vpc` is the CloudFormation resource."""

from aws_cdk import aws_ec2 as ec2

from efalaunch.cdk import network
from efalaunch.cdk.network import (
    SSH_PORT,
    SUBNET_HOST_BITS,
    ConnectEndpoint,
    Routes,
    Zone,
    ZoneSubnet,
)

__all__ = [
    "SSH_PORT",
    "SUBNET_HOST_BITS",
    "ConnectEndpoint",
    "EfaNetwork",
    "Routes",
    "Zone",
    "ZoneSubnet",
]


class EfaNetwork(network.EfaNetwork):
    """For apps that use `vpc.ref`. `efalaunch.cdk.EfaNetwork` gives an `ec2.IVpc`."""

    @property
    def vpc(self) -> ec2.CfnVPC:  # type: ignore[override]
        """The same as `cfn_vpc`."""
        return self.cfn_vpc
