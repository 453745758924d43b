"""Some of a back end's nodes: those of `verify --node`, or new ones beside borrowed idle ones."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from efalaunch.backends.backend import Backend, LookedFor
from efalaunch.checks.catalog.gpus import PROCESSES
from efalaunch.checks.readings import Answers, longest_wait, script_for
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job
from efalaunch.jobs.launcher import Launcher
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.progress import Progress
from efalaunch.model.record import RunRecord
from efalaunch.model.remote import Outcome, Shell, run_repeatable
from efalaunch.model.toolchain import Toolchain
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural

#: Seconds between looks at a borrowed node. The ranks of our own last job may take that to go.
_PAUSES = (0, 1, 3)


class Subset(Backend):
    """The named nodes. The others stay reachable, since the way in may lead through one."""

    def __init__(self, whole: Backend, names: Collection[str]) -> None:
        self.whole, self.names = whole, set(names)
        self.label, self.shell, self.remedies = whole.label, whole.shell, whole.remedies

    def nodes(self) -> Sequence[Node]:
        return [node for node in self.whole.nodes() if node.name in self.names]

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return self.whole.launcher(environment)

    def context(self) -> dict[str, str]:
        return self.whole.context()

    def unavailable(self) -> Mapping[str, Finding]:
        return {name: why for name, why in self.whole.unavailable().items() if name in self.names}

    def advisories(self) -> Sequence[Finding]:
        return self.whole.advisories()

    def commands_for(self, causes: Mapping[str, Finding]) -> list[str]:
        return self.whole.commands_for(causes)

    def keep_verdicts(self, record: RunRecord, looked_for: LookedFor) -> Sequence[Finding]:
        return self.whole.keep_verdicts(record, looked_for)

    def close(self) -> None:
        self.whole.close()


def only_some(names: Collection[str], total: int) -> Finding:
    """A note that a verdict is not about the whole cluster."""
    summary = f"The verdict is about {name_list(names)} alone, of {plural(total, 'node')}."
    return Finding(id="some-nodes-only", severity="info", summary=summary)


class PeerTakenError(Exception):
    """Someone has started work on a borrowed node, so the tests must end."""

    def __init__(self, node: str, processes: Sequence[str]) -> None:
        super().__init__(node)
        self.node, self.processes = node, tuple(processes)


class Trial(Subset):
    """Nodes under test, and peers, which are never replaced and never loaded while in use."""

    def __init__(
        self,
        whole: Backend,
        environment: Mapping[str, str],
        swap: Callable[[Sequence[str], Progress], Mapping[str, str]],
    ) -> None:
        """`swap` replaces nodes, and gives each one's successor."""
        super().__init__(whole, ())
        self.remedies = replace(whole.remedies, limit_flag="--retries")
        self.peers: set[str] = set()
        self._swap = swap
        # One for the whole run, since evidence that is kept before the tests bears its id too.
        self._launcher = _Careful(whole.launcher(environment), whole.shell, self.peers)

    def include(self, subjects: Collection[str], peers: Collection[str]) -> None:
        """Choose the nodes, before the tests start."""
        self.names.update(subjects, peers)
        self.peers.update(peers)

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return self._launcher

    def may_replace(self, name: str) -> bool:
        return name not in self.peers

    def replace(self, names: Sequence[str], progress: Progress) -> Mapping[str, str]:
        successors = self._swap(names, progress)
        self.names.update(successors.values())
        return successors


def gpu_processes(shell: Shell, node: str) -> tuple[Outcome, tuple[str, ...] | None]:
    """How the node answered, and the processes on its GPUs, or None if that is not known."""
    script = script_for("list the GPUs' processes", [PROCESSES])
    outcome = run_repeatable(shell, node, script, longest_wait([PROCESSES]) + 10)
    return outcome, Answers(outcome.stdout, [PROCESSES]).get(PROCESSES)


class _Careful(Launcher):
    """Looks at the peers again before each job, since their owner may start work at any time."""

    def __init__(self, inner: Launcher, shell: Shell, peers: Collection[str]) -> None:
        self.workspace, self._inner, self._shell, self._peers = inner.workspace, inner, shell, peers

    def lacks(self, tools: Toolchain) -> list[str]:
        return self._inner.lacks(tools)

    def ranks(self, job: Job) -> Handle:
        fan_out(self._require_idle, [node for node in job.nodes if node in self._peers])
        return self._inner.ranks(job)

    def script(self, id: str, node: str, script: str, timeout: float) -> Handle:
        if node in self._peers:
            self._require_idle(node)
        return self._inner.script(id, node, script, timeout)

    def daemon(self, node: str, script: str, seconds: float) -> Outcome:
        return self._inner.daemon(node, script, seconds)

    def _require_idle(self, node: str) -> None:
        for pause in _PAUSES:
            time.sleep(pause)
            _, processes = gpu_processes(self._shell, node)
            if processes == ():
                return
        raise PeerTakenError(node, processes or ())
