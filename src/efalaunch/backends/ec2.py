"""One of our own clusters on EC2."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from efalaunch.aws.instances import find_instances
from efalaunch.aws.session import Aws
from efalaunch.backends.backend import Backend, LookedFor, Remedies
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.lifecycle.inventory import (
    carry_over,
    describe_context,
    refresh,
    with_topology,
)
from efalaunch.cluster.lifecycle.replace import remove_nodes, replace_nodes
from efalaunch.cluster.lifecycle.retired_hosts import remember_gpus
from efalaunch.cluster.lifecycle.verdicts import record_verdicts
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import EfalaunchError
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.model.record import RunRecord
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome
from efalaunch.ssh.lasting import LastingShell
from efalaunch.util.text import plural

_TERMINATED = Outcome(None, trouble="unreachable", detail="its instance was terminated")


class ClusterShell:
    """A shell on a cluster whose nodes change."""

    def __init__(
        self, aws: Aws, cluster: Cluster, access: AccessOptions, progress: Progress
    ) -> None:
        self._aws, self._access, self._progress = aws, access, progress
        self._fleet = open_cluster(aws, cluster, access, progress)
        self._names = {node.name for node in cluster.nodes}

    def reopen(self, cluster: Cluster) -> None:
        """Reach these nodes from now on."""
        old, self._fleet = (
            self._fleet,
            open_cluster(self._aws, cluster, self._access, self._progress),
        )
        self._names = {node.name for node in cluster.nodes}
        old.close()

    def run(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object] | None = None,
        limit: int = MAX_OUTPUT_BYTES,
    ) -> Outcome:
        """See `Shell.run`."""
        if node not in self._names:
            return _TERMINATED
        return self._fleet.run(node, script, timeout=timeout, sink=sink, limit=limit)

    def run_lasting(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object] | None,
        limit: int,
    ) -> Outcome:
        """See `Fleet.run_lasting`."""
        if node not in self._names:
            return _TERMINATED
        return self._fleet.run_lasting(node, script, timeout=timeout, sink=sink, limit=limit)

    def close(self) -> None:
        """See `Shell.close`."""
        self._fleet.close()


class Ec2Backend(Backend):
    """`cluster` follows each change to its nodes."""

    shell: ClusterShell

    def __init__(
        self,
        aws: Aws,
        cluster: Cluster,
        access: AccessOptions,
        progress: Progress,
        *,
        plan: LaunchPlan | None = None,
        topology: bool = True,
    ) -> None:
        """Replacing needs the launch's `plan`. EC2 gives the `topology` of 100 nodes a second."""
        self._aws, self._plan, self._topology = aws, plan, topology
        self.cluster = with_topology(aws, cluster) if topology else cluster
        self.label = cluster.name
        self.shell = ClusterShell(aws, self.cluster, access, progress)
        self._fresh = True
        replacing = aws.options.command("replace", cluster.name, "--node", "N")
        self.remedies = Remedies(
            unreachable=f"Check the route, the key and its console output. `{replacing}` "
            "replaces a node that is dead.",
            replace=f"`{replacing}` puts a tested node in its place.",
        )

    def nodes(self) -> Sequence[Node]:
        """A listing can lag, so a node counts as gone only once EC2 shows it as ended."""
        if not self._fresh:
            with suppress(EfalaunchError):
                states = ("shutting-down", "terminated")
                ended = find_instances(self._aws, {tags.CLUSTER_ID: self.cluster.id}, states)
                ids = {instance.id for instance in ended}
                left = tuple(node for node in self.cluster.nodes if node.instance_id not in ids)
                self.cluster = replace(self.cluster, nodes=left)
        self._fresh = False
        return self.cluster.nodes

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return MpirunLauncher(LastingShell(self.shell), environment)

    def context(self) -> dict[str, str]:
        return describe_context(self._aws, self.cluster)

    def commands_for(self, causes: Mapping[str, Finding]) -> list[str]:
        numbers = ",".join(re.sub(r"^node-(?=\d+$)", "", name) for name in causes)
        return [self._aws.options.command("replace", self.cluster.name, "--node", numbers)]

    def shortfall(self) -> Finding | None:
        """The error of a cluster that has lost nodes."""
        cluster, command = self.cluster, self._aws.options.command
        if (missing := cluster.count - len(cluster.nodes)) <= 0:
            return None
        return Finding(
            id="nodes-missing",
            severity="error",
            summary=f"{missing} of the cluster's {plural(cluster.count, 'node')} no longer "
            f"{'exists' if missing == 1 else 'exist'}.",
            remedy=f"`{command('replace', cluster.name, '--bad')}` fills the gap, and "
            f"`{command('resize', cluster.name, '--count', str(len(cluster.nodes)))}` makes do "
            "with what is left.",
            action="replace",
        )

    def keep_verdicts(self, record: RunRecord, looked_for: LookedFor) -> Sequence[Finding]:
        """Keep each tested node's verdict with the cluster, and its GPUs' UUIDs on this machine."""
        remember_gpus(self.cluster.id, record)
        return record_verdicts(self._aws, self.cluster, record, looked_for)

    def replace(self, names: Sequence[str], progress: Progress) -> Mapping[str, str]:
        if self._plan is None:
            return super().replace(names, progress)
        try:
            cluster, successors = replace_nodes(
                self._aws, self._plan, self.cluster, names, progress
            )
        except EfalaunchError:
            with suppress(EfalaunchError):
                self._become(refresh(self._aws, self.cluster))
            raise
        self.follow(cluster)
        return successors

    def remove(self, names: Sequence[str], progress: Progress) -> None:
        self._become(remove_nodes(self._aws, self.cluster, names, progress))

    def follow(self, cluster: Cluster) -> None:
        """Take the cluster's nodes to be these from now on."""
        cluster = carry_over(self.cluster, cluster)
        self._become(with_topology(self._aws, cluster) if self._topology else cluster)

    def _become(self, cluster: Cluster) -> None:
        self.cluster, self._fresh = cluster, True
        self.shell.reopen(cluster)
