"""`ssh`: a session on one node. It is `open_shell` here, since `efalaunch.ssh` is a package."""

from collections.abc import Callable, Sequence

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.commands import choose_nodes, user_command
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.errors import AwsError, UsageError
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.terminal import attach

#: What OpenSSH exits with when it has no exit code to pass on.
DROPPED = 255


def open_shell(
    name: str | None = None,
    command: str | Sequence[str] = (),
    *,
    node: str | int | None = None,
    on_connected: Callable[[], object] | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> int:
    """Join this process's standard streams to a shell on a node, or to one command there.

    Returns its exit code, or 255 if the connection dropped. Call it from the main thread.
    """
    words = [command] if isinstance(command, str) else command
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster, progress = find_cluster(account, name, changing=bool(words)), progress or Progress()
    chosen = choose_nodes(cluster, node)
    require(node is None or len(chosen) == 1, "ssh takes one node.", "Use exec for several.")
    target = min(chosen, key=lambda each: each.state != "running").name
    script = user_command(words) if words else None
    with open_cluster(account, cluster, access, progress) as fleet:
        try:
            code = attach(fleet, target, script, on_connected or (lambda: None))
        except ConnectError as error:
            kind = UsageError if error.refused else AwsError
            raise kind(f"Cannot reach {target}. {error}") from None
    if code is None:
        progress.note(f"The session on {target} ended without an exit code.")
    return DROPPED if code is None else code
