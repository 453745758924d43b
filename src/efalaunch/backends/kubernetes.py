"""The nodes of a Kubernetes cluster, through one pod on each."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from efalaunch.backends.backend import Backend, Remedies
from efalaunch.containers.survey import survey_files
from efalaunch.errors import UsageError
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.pods import Pod, PodLauncher
from efalaunch.kube import image
from efalaunch.kube.choice import USUAL_TAINTS, choose, left_alone
from efalaunch.kube.client import Client
from efalaunch.kube.kubeconfig import Kubeconfig
from efalaunch.kube.nodes import HYPERPOD_HEALTH
from efalaunch.kube.pods import Pods, list_nodes
from efalaunch.kube.startup import Status
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import KNOWN_HARDWARE, known_hardware
from efalaunch.model.options import TargetOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import run_repeatable
from efalaunch.nccl.launches import torch_files
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural

#: A training image of 20 GB, pulled by every node at once, can take most of this.
START_SECONDS = 1200

#: By a finding's action. A replacement destroys the node's volumes, so it is never a guess.
_HYPERPOD_STEPS = {
    "replace": "UnschedulablePendingReplacement",
    "reboot": "UnschedulablePendingReboot",
}
_PLACE = {"region": "topology.kubernetes.io/region", "zone": "topology.kubernetes.io/zone"}
_PLACE["zone_id"] = "topology.k8s.aws/zone-id"
_UNFIT_IMAGE = (
    "The image needs sh, coreutils, Python and PyTorch. --container-python names an interpreter "
    "that is not on its PATH."
)


class KubernetesBackend(Backend):
    """It only reads the cluster until `start`."""

    label = "kubernetes"
    confined = True
    remedies = Remedies(unreachable="See `kubectl describe node`, and the namespace's events.")

    def __init__(self, target: TargetOptions, reference: str, progress: Progress) -> None:
        self._reference, self._progress = reference, progress
        self._tolerated = tuple(dict.fromkeys((*USUAL_TAINTS, *target.tolerate)))
        told = known_hardware(target.type).instance_type if target.type else None
        progress.phase("Listing the nodes")
        config = Kubeconfig(target.context)
        self._context, self._namespace = config.context, target.namespace or config.namespace
        self._client = Client(config)
        listed = list_nodes(self._client, target.selector)
        choice = choose(listed, target.selector, told, self._tolerated)
        #: What the nodes' labels say that they should have.
        self.hardware = KNOWN_HARDWARE.get(choice.type)
        self._nodes = {node.name: node for node in choice.nodes}
        self._unavailable = dict(choice.unavailable)
        self._free = [node for node in choice.nodes if node.name not in choice.unavailable]
        self._pods = Pods(self._client, self._namespace, self._free)
        self.shell = self._pods.shell
        self._running: dict[str, Status] = {}
        self._ready: dict[str, Pod] = {}

    def start(self, python: str | None, lifetime: float, timeout: float | None) -> None:
        """Give each free node a pod, which ends by itself once the tests have had `lifetime`.

        Nodes whose pods do not start are left unproven. If none starts, that is an error.
        """
        if not self._free:
            return
        timeout = timeout or START_SECONDS
        self._progress.phase(f"Starting {plural(len(self._free), 'pod')}", len(self._free))
        statuses = self._pods.start(
            self._reference,
            self._tolerated,
            lifetime=timeout + lifetime,
            timeout=timeout,
            progress=self._progress,
        )
        self._running = {node: each for node, each in statuses.items() if each.state == "running"}
        failures = {n: (s.said, s.remedy) for n, s in statuses.items() if n not in self._running}
        script = image.equip_script(python)
        outcomes = fan_out(
            lambda node: run_repeatable(self.shell, node, script, image.TIMEOUT), self._running
        )
        for node, outcome in outcomes.items():
            if outcome.ok:
                address = self._running[node].address
                self._ready[node] = Pod(address, *image.read_equipment(outcome.stdout))
            else:
                remedy = self.remedies.unreachable if outcome.trouble else _UNFIT_IMAGE
                failures[node] = (outcome.reason.rstrip("."), remedy)
        if not self._ready:
            (said, remedy), _ = Counter(failures.values()).most_common(1)[0]
            raise UsageError(f"No pod of {self._reference} could be used: {said}.", remedy)
        for node, (said, remedy) in failures.items():
            why = "its pod could not be used"
            self._unavailable[node] = left_alone(node, "pod-not-started", why, remedy, [said])

    def nodes(self) -> Sequence[Node]:
        return [each.node for each in self._nodes.values()]

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return PodLauncher(self.shell, environment, self._ready, torch_files() | survey_files())

    def context(self) -> dict[str, str]:
        found = {
            "kubernetes_context": self._context,
            "kubernetes_namespace": self._namespace,
            "container": self._reference,
        }
        for key, label in _PLACE.items():
            found[key] = ", ".join(sorted({n.labels.get(label, "") for n in self._free} - {""}))
        return {key: value for key, value in found.items() if value}

    def unavailable(self) -> Mapping[str, Finding]:
        return self._unavailable

    def advisories(self) -> list[Finding]:
        found = []
        if limits := sorted({limit for each in self._running.values() for limit in each.limits}):
            found.append(
                Finding(
                    id="pod-limited",
                    severity="warning",
                    summary=f"The namespace limited the pods to {name_list(limits)}, which can "
                    "slow or end the tests.",
                    remedy="If a test fails, try a --namespace without a LimitRange.",
                )
            )
        if len(images := Counter(each.image_id for each in self._running.values())) > 1:
            found.append(
                Finding(
                    id="image-differs",
                    severity="warning",
                    summary=f"The nodes do not all have the same image for {self._reference}.",
                    remedy="Give --container a digest: a node keeps the tag that it pulled first.",
                    evidence=tuple(f"{id}: {plural(n, 'node')}" for id, n in images.most_common(8)),
                )
            )
        return found

    def commands_for(self, causes: Mapping[str, Finding]) -> list[str]:
        commands = []
        for name, cause in causes.items():
            node = self._nodes[name]
            if node.labels.get(HYPERPOD_HEALTH) in _HYPERPOD_STEPS.values():
                continue
            if node.hyperpod and (step := _HYPERPOD_STEPS.get(cause.action or "")):
                label = f"{HYPERPOD_HEALTH}={step}"
                commands.append(self._kubectl("label", "node", name, label, "--overwrite"))
            elif not node.cordoned:
                commands.append(self._kubectl("cordon", name))
        return commands

    def close(self) -> None:
        """Delete the pods, even if interrupted in doing so."""
        try:
            reason = self._pods.remove()
        except KeyboardInterrupt:
            self._warn_of_pods(self._pods.remove(wait=False))
            raise
        finally:
            self._client.close()
        self._warn_of_pods(reason)

    def _warn_of_pods(self, reason: str) -> None:
        if reason:
            where = ("--namespace", self._namespace, "--selector", self._pods.selector)
            command = self._kubectl("delete", "pods", *where)
            self._progress.warn(f"The test pods may still hold their GPUs. {reason} Run: {command}")

    def _kubectl(self, *words: str) -> str:
        """The current context may be another by the time that anyone runs this."""
        return shlex.join(
            ["kubectl", *words, *(("--context", self._context) if self._context else ())]
        )
