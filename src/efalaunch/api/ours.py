"""One of our own clusters under test: its shell, its replacements and its end."""

from collections.abc import Sequence
from contextlib import suppress

from efalaunch.acceptance import conda
from efalaunch.acceptance.journal import Journal
from efalaunch.acceptance.merging import merge
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.lifecycle.inventory import describe_context, refresh, with_topology
from efalaunch.cluster.lifecycle.replace import replace_nodes
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import EfalaunchError
from efalaunch.jobs.runner import Runner
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural


def introduce(aws: Aws, cluster: Cluster, journal: Journal) -> Cluster:
    """Tell the journal which cluster it is about, and find the nodes' places in the network."""
    evidence = journal.evidence
    evidence.endpoint, evidence.cluster = aws.endpoint, cluster.name
    evidence.cluster_state = "running"
    evidence.context = describe_context(aws, cluster)
    # Only pair rounds need it, and EC2 answers for 100 nodes a second.
    return cluster if evidence.level == "quick" else with_topology(aws, cluster)


def install_conda(
    shell: Shell, names: Sequence[str], specs: str, progress: Progress
) -> list[Finding]:
    """Install --conda on these nodes, all at once."""
    progress.phase("Installing the conda environment", len(names))

    def install(name: str) -> list[Finding]:
        found = conda.install(shell, name, conda.parse_specs(specs))
        progress.advance()
        return found

    return merge(finding for found in fan_out(install, names).values() for finding in found)


class Replacements:
    """Swaps bad nodes for new ones, up to a number, and keeps the runner's shell on the result."""

    def __init__(
        self,
        aws: Aws,
        plan: LaunchPlan,
        cluster: Cluster,
        access: AccessOptions,
        runner: Runner,
        journal: Journal,
        allowed: int,
    ) -> None:
        self.cluster = cluster
        self._aws, self._plan, self._access = aws, plan, access
        self._runner, self._journal = runner, journal
        self._left = allowed

    def __call__(self, culprits: Sequence[str]) -> dict[str, Node]:
        names = culprits[: self._left]
        if spared := culprits[self._left :]:
            summary = f"--replace ran out, with {plural(len(spared), 'node')} still to replace."
            self._remark("replacements-exhausted", summary, "Raise --replace.")
        if not names:
            return {}
        self._left -= len(names)
        journal = self._journal
        try:
            cluster, successors = replace_nodes(self._aws, self._plan, self.cluster, names, journal)
        except EfalaunchError as error:
            summary = f"{name_list(names)} could not be replaced. {error.message}"
            self._remark("replacement-failed", summary, error.remedy)
            with suppress(EfalaunchError):
                self._reopen(refresh(self._aws, self.cluster))
            return {}
        self._reopen(with_topology(self._aws, cluster))
        if specs := self._plan.options.conda:
            new = list(successors.values())
            journal.evidence.notes += install_conda(self._runner.shell, new, specs, journal)
        nodes = {node.name: node for node in self.cluster.nodes}
        return {old: nodes[new] for old, new in successors.items()}

    def _reopen(self, cluster: Cluster) -> None:
        self.cluster = cluster
        shell = open_cluster(self._aws, cluster, self._access, self._journal)
        self._runner.shell.close()
        self._runner.shell = shell
        present = {node.name for node in cluster.nodes}
        for name in set(self._runner.members) - present:
            del self._runner.members[name]
        self._runner.touched &= present

    def _remark(self, id: str, summary: str, remedy: str) -> None:
        self._journal.warn(summary)
        self._journal.evidence.remarks.append(
            Finding(id=id, severity="warning", summary=summary, remedy=remedy)
        )
