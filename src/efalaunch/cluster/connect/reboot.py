"""One more boot for a node whose cloud-init ran before its network driver had loaded.

Such a node has no login key and no user data, and so no deadline. The next boot finds EC2's
metadata, and counts as the first (canonical/cloud-init issues 6498 and 6697).
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from efalaunch.aws.errors import DENIED, error_code
from efalaunch.aws.instances import reboot
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.errors import AwsError, EfalaunchError, UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.ssh.failure import ConnectError

FORMAT_VERSION = 1


def missed_network(node: Node) -> str:
    """The start of a sentence about such a node."""
    return f"cloud-init on {node.name} missed the network, so it has no login key and no deadline"


class Reboot:
    """Reboots one node at most once, over all the commands that run on this machine."""

    def __init__(self, aws: Aws, cluster_id: str, node: Node, progress: Progress) -> None:
        self._aws, self._cluster_id, self._node, self._progress = aws, cluster_id, node, progress
        self._cured: str | None = None
        self._refusal: str | None = None
        #: When its second boot began, as far as this command knows.
        self.began: datetime | None = None

    def cure(self, failure: str, booting: bool) -> ConnectError:
        """What to make of a console that ends in this failure. Only a new node is rebooted."""
        node = self._node
        self._cured = self._cured or self._load()
        if self._cured is None and booting and not self._refusal:
            try:
                self._reboot(failure)
            except AwsError as error:
                return ConnectError("pending", f"{missed_network(node)}. {error.message}")
        if self._cured == failure and booting:
            return ConnectError(
                "rebooting",
                f"{node.name} was rebooted because cloud-init missed the network, and its console "
                "shows no new host key yet. Raise --connect-timeout.",
            )
        if self._cured:
            advice = "A reboot did not help: replace the node."
        else:
            by_hand = f"aws ec2 reboot-instances --instance-ids {node.instance_id}"
            advice = (
                f"{self._refusal or ''} `{by_hand} --region {self._aws.region}` cures the node."
            )
        return ConnectError("keyless", f"{missed_network(node)}. {advice.strip()}")

    def _reboot(self, failure: str) -> None:
        node = self._node
        try:
            reboot(self._aws, [node.instance_id or ""])
        except AwsError:
            raise
        except EfalaunchError as error:
            self._refusal = error.message
            if error_code(error) in DENIED:
                self._refusal = (
                    "AWS denied ec2:RebootInstances, which `efalaunch infra deploy` adds to the "
                    "operator policy."
                )
            self._progress.warn(f"{missed_network(node)}. {self._refusal}")
            return
        self._cured, self.began = failure, self._aws.clock.now()
        self._progress.warn(f"{missed_network(node)}. Rebooting it once.")
        # With a full disk the memory of it still holds for this run.
        with suppress(OSError, UsageError):
            self._file().write_text(json.dumps({"format": FORMAT_VERSION, "after": failure}))

    def _file(self) -> Path:
        name = re.sub(r"[^\w-]", "_", self._node.instance_id or self._node.name)
        return cluster_dir(self._cluster_id) / f"rebooted-{name}.json"

    def _load(self) -> str | None:
        with suppress(OSError, UsageError, ValueError, LookupError, TypeError):
            return str(json.loads(self._file().read_bytes())["after"])
        return None
