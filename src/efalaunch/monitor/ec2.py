"""One of our clusters as the source of a sweep. Its calls are the same few at any size."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from efalaunch.aws.errors import DENIED, error_code
from efalaunch.aws.instances import find_instances
from efalaunch.aws.session import Aws
from efalaunch.aws.status import read_statuses
from efalaunch.cluster.connect.access import BOOT_TIME, open_cluster
from efalaunch.cluster.connect.state import private_key_path
from efalaunch.cluster.lifecycle.blocks import with_block_ends
from efalaunch.cluster.lifecycle.inventory import cluster_from, find_cluster, hardware_of
from efalaunch.cluster.lifecycle.verdicts import (
    next_verdict,
    verdicts_from,
    verdicts_of,
    write_verdicts,
)
from efalaunch.errors import CredentialsError, EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding
from efalaunch.model.health import FROM_EC2, InstanceStatus, LastVerdict
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell
from efalaunch.monitor import ec2_findings
from efalaunch.monitor.judge import for_people, would_show
from efalaunch.monitor.result import Health
from efalaunch.monitor.sources import Source

#: A node that is still booting is unknown for this sweep, where a launch would wait for it.
_BOOT_PATIENCE = 30.0


def _layout(cluster: Cluster) -> list[object]:
    """What a shell on it depends on."""
    return [(n.name, n.instance_id, n.state, n.public_address) for n in cluster.nodes]


class ClusterSource(Source):
    """While AWS does not answer, the nodes and what EC2 said of them stay as last seen."""

    unreachable_remedy = "Check the route and its console output. Reboot or replace it."

    def __init__(
        self, name: str | None, access: AccessOptions, options: AwsOptions, progress: Progress
    ) -> None:
        self._access, self._options, self._progress = access, options, progress
        self._aws = aws = Aws(options)
        self._cluster = cluster = find_cluster(aws, name)
        self.nodes, self.shell = cluster.nodes, self._open(aws, cluster)
        self.hardware, self.endpoint = hardware_of(aws, cluster), aws.endpoint
        self.counters_file = private_key_path(cluster.id).with_name("counters.json")
        self._renew = False
        #: By instance id. None where this sweep could not read the tags.
        self._kept: dict[str, LastVerdict] | None = None
        self._statuses: dict[str, InstanceStatus] = {}
        self._statuses_are_current = False

    def _open(self, aws: Aws, cluster: Cluster) -> Shell:
        access, booted = self._access, aws.clock.now() - BOOT_TIME
        if not access.connect_timeout and any(
            (node.launched_at or booted) > booted for node in cluster.nodes
        ):
            access = replace(access, connect_timeout=_BOOT_PATIENCE)
        return open_cluster(aws, cluster, access, self._progress)

    def refresh(self) -> list[Finding]:
        self._kept, self._statuses_are_current = None, False
        try:
            self._read_nodes()
            found = self._read_statuses() + self._read_block()
        except EfalaunchError as error:
            self._renew |= isinstance(error, CredentialsError)
            found = [ec2_findings.unread("the cluster's state", error, needed=True)]
        now = self._aws.clock.now()
        for node in self.nodes:
            if status := self._statuses.get(node.instance_id or ""):
                found += ec2_findings.judge_status(node.name, status, now)
        return [*found, *ec2_findings.judge_cluster(self._cluster, now, self._options)]

    def _read_nodes(self) -> None:
        # A session reads the credentials file once, so renewed keys need a new one.
        aws, before = Aws(self._options) if self._renew else self._aws, self._cluster
        instances = list(find_instances(aws, {tags.CLUSTER_ID: before.id}))
        cluster = cluster_from(aws.region, instances) if instances else replace(before, nodes=())
        # With no nodes there is nothing to open, and `down` has removed the key.
        if instances and (aws is not self._aws or _layout(cluster) != _layout(before)):
            old, self.shell = self.shell, self._open(aws, cluster)
            old.close()
        self._aws, self._renew = aws, False
        self._cluster, self.nodes = replace(cluster, ends_at=before.ends_at), cluster.nodes
        self._kept = verdicts_of(instances)

    def _read_statuses(self) -> list[Finding]:
        ids = [n.instance_id for n in self.nodes if n.instance_id and n.state == "running"]
        try:
            self._statuses = read_statuses(self._aws, ids, self._cluster.zone)
        except EfalaunchError as error:
            # The first release's operator policy does not allow the call.
            if error_code(error) not in DENIED:
                raise
            finding = ec2_findings.unread("status checks and events", error, needed=False)
            remedy = "Allow ec2:DescribeInstanceStatus, as `efalaunch infra deploy` does."
            return [replace(finding, remedy=remedy)]
        self._statuses_are_current = True
        return []

    def _read_block(self) -> list[Finding]:
        (cluster,) = with_block_ends(self._aws, [replace(self._cluster, ends_at=None)])
        if cluster.prepaid and not cluster.ends_at:
            return [ec2_findings.unread("the end of the Capacity Block", None, needed=False)]
        self._cluster = cluster
        return []

    def settle(self, health: Health, waived: Collection[str]) -> Health:
        name, command = self._cluster.name, self._options.command
        findings = for_people([*health.findings, *self._keep(health, waived)])
        steps = []
        for action in ("reboot", "replace"):
            nodes = (n for f in findings if f.blames and f.action == action for n in f.nodes)
            if chosen := ",".join(dict.fromkeys(nodes)):
                steps.append(command(action, name, "--node", chosen))
        return replace(
            health,
            findings=findings,
            cluster=name,
            ends_at=self._cluster.ends_at,
            next_steps=tuple(steps),
        )

    def _keep(self, health: Health, waived: Collection[str]) -> list[Finding]:
        if (kept := self._kept) is None:
            return []
        names = {node.instance_id or "": node.name for node in self.nodes}

        def looked_for(instance_id: str, cause: str) -> bool:
            if cause in waived:
                return True
            if cause in FROM_EC2:
                return self._statuses_are_current and instance_id in self._statuses
            return would_show(cause, health.facts.get(names[instance_id]))

        found = verdicts_from(health.nodes, health.findings)
        warnings = write_verdicts(self._aws, kept, found, looked_for)
        verify = self._options.command("verify", self._cluster.name)
        for id, verdict in found.items():
            standing = next_verdict(kept[id], verdict, partial(looked_for, id)).causes
            if verdict.health == "good" and standing:
                warnings.append(ec2_findings.failed_earlier(names[id], standing, verify))
        return warnings
