"""CDK constructs for the network and IAM that EFA clusters need. They need the `cdk` extra."""

from importlib.util import find_spec

if find_spec("aws_cdk") is None:
    raise ModuleNotFoundError(
        "efalaunch.cdk needs the AWS CDK. Install efalaunch with its extra: efalaunch[cdk].",
        name="aws_cdk",
    )

from efalaunch.cdk.network import EfaNetwork
from efalaunch.cdk.node_role import NodeRole
from efalaunch.cdk.operator_policy import OperatorPolicy
from efalaunch.cdk.security_group import EfaSecurityGroup

__all__ = ["EfaNetwork", "EfaSecurityGroup", "NodeRole", "OperatorPolicy"]
