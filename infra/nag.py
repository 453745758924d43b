"""Another name for `efalaunch.cdk.nag`."""

from efalaunch.cdk.nag import accept

__all__ = ["accept"]
