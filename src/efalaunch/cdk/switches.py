"""Optional parts, chosen either at synthesis or by a CloudFormation condition at deployment."""

from aws_cdk import Aws, CfnCondition, CfnResource, Fn
from constructs import Construct

Switch = bool | CfnCondition


def only_if(switch: Switch, scope: Construct) -> None:
    """Make every resource under `scope` depend on the switch, where it is a condition."""
    if isinstance(switch, CfnCondition):
        for child in scope.node.find_all():
            if isinstance(child, CfnResource):
                child.cfn_options.condition = switch


def both(scope: Construct, id: str, first: Switch, second: Switch) -> Switch:
    """A switch that is on when both are."""
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    # The CDK's Python types fail to say that a condition is an expression.
    expression = Fn.condition_and(first, second)  # type: ignore[arg-type]
    return CfnCondition(scope, id, expression=expression)


def value_if(switch: Switch, value: str) -> str:
    """A list entry that CloudFormation drops when the condition is false."""
    if isinstance(switch, CfnCondition):
        return Fn.condition_if(switch.logical_id, value, Aws.NO_VALUE).to_string()
    return value
