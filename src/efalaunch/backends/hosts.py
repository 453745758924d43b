"""Anyone's hosts, over SSH."""

from collections.abc import Mapping, Sequence

from efalaunch.backends.backend import Backend, Remedies
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model.cluster import Node
from efalaunch.model.options import AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.hosts import open_hosts
from efalaunch.ssh.lasting import LastingShell


class HostsBackend(Backend):
    """The hosts of a file. It needs nothing of AWS."""

    shell: Fleet
    label = "hosts"
    remedies = Remedies(unreachable="Check the route, the key and the host, or replace it.")

    def __init__(self, nodes: Sequence[Node], access: AccessOptions, progress: Progress) -> None:
        self._nodes = nodes
        self.shell = open_hosts(nodes, access, progress)

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return MpirunLauncher(LastingShell(self.shell), environment)
