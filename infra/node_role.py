"""Another name for `efalaunch.cdk.node_role`."""

from efalaunch.cdk.node_role import CONDA_BUCKET, SESSION_MANAGER, NodeRole

__all__ = ["CONDA_BUCKET", "SESSION_MANAGER", "NodeRole"]
