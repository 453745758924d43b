"""Names that the CloudFormation stack and the launcher agree on."""

import re
from collections.abc import Iterable

#: Network and IAM share one stack, since a bare `cdk deploy` refuses an app that has several.
STACK = "efalaunch"
FORMAT_VERSION = "1"
MAX_ZONES = 6
#: A /16 holds eight /19s, and these take the last two.
MAX_LOCAL_ZONES = 2

# Parameters. Zones are numbered from 1, and an unused one is empty.
ZONE_PARAMETER = "Zone{}"
LOCAL_ZONE_PARAMETER = "LocalZone{}"
VPC_CIDR_PARAMETER = "VpcCidr"
PRIVATE_CIDR_PARAMETER = "PrivateCidr"
NAT_PARAMETER = "Nat"
CONNECT_ENDPOINT_PARAMETER = "ConnectEndpoint"

DEFAULT_VPC_CIDR = "10.0.0.0/16"
#: Twelve /19s outgrow one /16, and EC2 lets a VPC in any private range add from 100.64.0.0/10.
DEFAULT_PRIVATE_CIDR = "100.64.0.0/16"

# Outputs. The numbered ones exist for each zone in use, the Local Zones from MAX_ZONES + 1.
VERSION_OUTPUT = "FormatVersion"
VPC_OUTPUT = "VpcId"
SECURITY_GROUP_OUTPUT = "EfaSecurityGroupId"
ZONE_OUTPUT = "Zone{}"
PUBLIC_SUBNET_OUTPUT = "PublicSubnet{}"
PLACEMENT_GROUP_OUTPUT = "PlacementGroup{}"
#: Only with the NAT option.
PRIVATE_SUBNET_OUTPUT = "PrivateSubnet{}"
#: Only with the Instance Connect Endpoint option.
CONNECT_ENDPOINT_OUTPUT = "ConnectEndpointId"
INSTANCE_PROFILE_OUTPUT = "InstanceProfileArn"
NODE_ROLE_OUTPUT = "NodeRoleArn"
OPERATOR_POLICY_OUTPUT = "OperatorPolicyArn"


def regular_zones(region: str, names: Iterable[str]) -> list[str]:
    """The region's own zones, sorted. Local and Wavelength Zones have longer names."""
    return sorted({name for name in names if re.fullmatch(re.escape(region) + "[a-z]", name)})
