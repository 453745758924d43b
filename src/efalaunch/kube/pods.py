"""One run's pods: making them, keeping them alive and removing them."""

import math
import resource
import secrets
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from efalaunch.errors import AwsError, EfalaunchError
from efalaunch.kube.client import WIDTH, Client
from efalaunch.kube.manifest import HEARTBEAT, NAME, ORPHAN_SECONDS, OURS, RUN, hostnames, pod_for
from efalaunch.kube.nodes import KubeNode, read_nodes
from efalaunch.kube.shell import PodShell
from efalaunch.kube.startup import PATIENCE, Startup, Status, status_of
from efalaunch.model.progress import Progress
from efalaunch.util.parallel import fan_out

REMOVE_SECONDS = 90

_HEARTBEAT_SCRIPT = f"# efalaunch: keep the pod\n: > {HEARTBEAT}\n"


def list_nodes(client: Client, selector: str | None) -> list[KubeNode]:
    """Two requests, however many nodes there are."""
    nodes = client.items("/api/v1/nodes", labelSelector=selector or "")
    unended = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="
    return read_nodes(nodes, client.items("/api/v1/pods", fieldSelector=unended))


class Pods:
    """A pod for each of these nodes. Whatever `start` does, `remove` has to follow."""

    def __init__(self, client: Client, namespace: str, nodes: Sequence[KubeNode]) -> None:
        self._client, self._nodes = client, nodes
        self._namespace = f"/api/v1/namespaces/{namespace}"
        self._path = f"{self._namespace}/pods"
        self._run = secrets.token_hex(4)
        #: Matches this run's pods.
        self.selector = f"{RUN}={self._run}"
        self._names = {n.name: f"{NAME}-{self._run}-{index}" for index, n in enumerate(nodes)}
        self._startup = Startup(self._names.values())
        self._created = False
        self._ending = threading.Event()
        self.shell = PodShell(client, self._path, self._names)

    def start(
        self,
        image: str,
        tolerated: Collection[str],
        *,
        lifetime: float,
        timeout: float,
        progress: Progress,
    ) -> dict[str, Status]:
        """Make the pods, and return where each node's stands once it is no use waiting longer."""
        # This clears away what killed runs left, and shows that we may delete before we create.
        for phase in ("Succeeded", "Failed"):
            ended = {"labelSelector": "=".join(OURS), "fieldSelector": f"status.phase={phase}"}
            self._client.delete_all(self._path, **ended)
        self.shell.check_permission(self._names[self._nodes[0].name])

        hosts = hostnames(list(self._names))

        def create(node: KubeNode) -> None:
            name, host = self._names[node.name], hosts.get(node.name)
            pod = pod_for(node, name, self._run, image, lifetime, tolerated, host)
            self._client.create(self._path, pod)

        _raise_file_limit(2 * len(self._nodes) + 256)
        self._created = True
        # Leaving the block waits for the requests in flight, so that none lands after `remove`.
        with ThreadPoolExecutor(WIDTH) as pool:
            list(pool.map(create, self._nodes))
        threading.Thread(target=self._keep_alive, daemon=True).start()
        self._wait(time.monotonic() + timeout, progress)
        statuses = self._with_events(self._startup.statuses)
        return {node: statuses[name] for node, name in self._names.items()}

    def _wait(self, deadline: float, progress: Progress) -> None:
        startup = self._startup

        def left() -> float:
            now = time.monotonic()
            return min(deadline - now, startup.seconds_left(now))

        while (seconds := left()) > 0:
            watch = math.ceil(min(seconds, PATIENCE))
            for kind, pod in self._client.watch(self._path, watch, labelSelector=self.selector):
                status = Status("failed", "it was deleted") if kind == "DELETED" else status_of(pod)
                if startup.update(pod["metadata"]["name"], status, time.monotonic()):
                    progress.advance()
                if left() <= 0:
                    return
            time.sleep(0.2)

    def _with_events(self, statuses: dict[str, Status]) -> dict[str, Status]:
        """Only its events say why a pod is still being created, such as for want of an address."""
        slow = {name: status for name, status in statuses.items() if status.state == "starting"}
        events = []
        with suppress(EfalaunchError):
            path = f"{self._namespace}/events"
            events = (
                self._client.items(path, fieldSelector="involvedObject.kind=Pod") if slow else []
            )
        for event in sorted(events, key=lambda event: event.get("lastTimestamp") or ""):
            if (name := event["involvedObject"].get("name")) in slow:
                said = " ".join(f"{statuses[name].said}: {event.get('message', '')}".split())
                slow[name] = replace(statuses[name], said=said[:600].rstrip("."))
        return statuses | slow

    def _keep_alive(self) -> None:
        def beat(node: str) -> None:
            if self._startup.statuses[self._names[node]].state == "running":
                self.shell.run(node, _HEARTBEAT_SCRIPT, timeout=30)

        while not self._ending.wait(ORPHAN_SECONDS / 5):
            fan_out(beat, self._names)

    def remove(self, *, wait: bool = True) -> str:
        """Delete the pods, and `wait` until their devices are free. Returns why not, or ""."""
        self._ending.set()
        self.shell.close()
        client, deadline = self._client, time.monotonic() + REMOVE_SECONDS
        reason, failure, pause = "", "", 0.25
        while self._created and time.monotonic() < deadline:
            try:
                left = client.items(self._path, labelSelector=self.selector)
                if not left:
                    return ""
                reason = f"Kubernetes has yet to end {len(left):,} of them."
                if any(not pod["metadata"].get("deletionTimestamp") for pod in left):
                    client.delete_all(self._path, labelSelector=self.selector)
                if not wait:
                    return ""
            except EfalaunchError as error:
                # Among a thousand pods, a deletion can time out and still have done its part.
                if failure == error.message and not isinstance(error, AwsError):
                    return failure
                reason = failure = error.message
            time.sleep(pause)
            pause = min(2 * pause, 10)
        return reason


def _raise_file_limit(wanted: int) -> None:
    """Each node can have a connection for its job, and another for its heartbeat."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
