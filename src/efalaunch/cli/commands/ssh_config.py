"""`efalaunch ssh-config`."""

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.output import Output
from efalaunch.cli.streams import say
from efalaunch.model.options import AccessOptions, AwsOptions


def ssh_config(
    aws: AwsOptions, access: AccessOptions, output: Output, name: ClusterName = None
) -> None:
    """Print an OpenSSH config with a host NAME-N for each node, for ssh, rsync and editors.

    It pins the host keys, and follows the cluster's route. Run it again when nodes change.

    Example:
      efalaunch ssh-config train > train.config
      ssh -F train.config train-0
    """
    with output.progress() as progress:
        made = efalaunch.ssh_config(name, access=access, aws=aws, progress=progress)
    output.emit(made.to_json(), lambda: made.text)
    if not output.wants_json:
        host = next(iter(made.hosts))
        say(f"For plain `ssh {host}`, put this at the top of ~/.ssh/config:\n  {made.include}")
