"""Another name for `efalaunch.cdk.switches`."""

from efalaunch.cdk.switches import Switch, both, only_if, value_if

__all__ = ["Switch", "both", "only_if", "value_if"]
