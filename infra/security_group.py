"""Another name for `efalaunch.cdk.security_group`."""

from efalaunch.cdk.security_group import ALL_PROTOCOLS, ANYWHERE, EfaSecurityGroup

__all__ = ["ALL_PROTOCOLS", "ANYWHERE", "EfaSecurityGroup"]
