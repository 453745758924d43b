"""The ProxyCommand in configs from `efalaunch ssh-config`. Saved configs rely on its arguments."""

import argparse
import sys
from contextlib import suppress

from efalaunch.api.ssh_config import tunnel
from efalaunch.cli.ending import guarded
from efalaunch.model.options import AwsOptions


def main() -> int:
    """Run one tunnel to its end."""
    parser = argparse.ArgumentParser(prog="python -m efalaunch.cli.tunnel", description=__doc__)
    parser.add_argument("cluster")
    parser.add_argument("instance_id")
    parser.add_argument("route", choices=("ssm", "eice"))
    parser.add_argument("port", type=int)
    for flag in ("--region", "--profile", "--owner"):
        parser.add_argument(flag)
    given = parser.parse_args()

    def run() -> None:
        aws = AwsOptions(region=given.region, profile=given.profile, owner=given.owner)
        # ssh ends its proxy with SIGHUP.
        with suppress(KeyboardInterrupt):
            tunnel(given.cluster, given.instance_id, given.route, given.port, aws)

    return guarded(run, json=False)


if __name__ == "__main__":
    sys.exit(main())
