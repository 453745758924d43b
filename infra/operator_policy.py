"""Another name for `efalaunch.cdk.operator_policy`."""

from efalaunch.cdk.operator_policy import OperatorPolicy, Statement

__all__ = ["OperatorPolicy", "Statement"]
