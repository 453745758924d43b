"""How far the pods have got, and when to stop waiting for them. It makes no call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from efalaunch.kube.manifest import CONTAINER

#: Seconds for which a pod may be stuck. The kubelet tries a pull again after 10, 30 and 70.
PATIENCE = 20
#: The same for a pull that works on other nodes, and so may only have been throttled. A pod shows
#: its last failure for as long as the next pull takes, so this counts from the latest pod to run.
PULL_PATIENCE = 300

_PULLING = ("ErrImagePull", "ImagePullBackOff")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")

State = Literal["starting", "unscheduled", "unpulled", "running", "failed"]
_REMEDIES: dict[State, str] = {
    "starting": "See `kubectl describe node`. For a slow pull, raise --connect-timeout.",
    "unscheduled": "Test again when the node has room.",
    "unpulled": "Check --container. For a private registry, give the namespace's default service "
    "account an imagePullSecret.",
    "failed": "Check --container, which needs sh, and the node's device plugins.",
}


@dataclass(frozen=True)
class Status:
    """Where a pod stands, in Kubernetes's words."""

    state: State
    said: str = ""
    #: Of a running pod.
    address: str = ""
    image_id: str = ""
    #: The limits on CPU and memory that the namespace put on it.
    limits: tuple[str, ...] = ()

    @property
    def remedy(self) -> str:
        """What to do about a pod that got no further."""
        return _REMEDIES[self.state]


def status_of(pod: Any) -> Status:
    """From the API's pod."""
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    if pod["metadata"].get("deletionTimestamp"):
        return Status("failed", "the pod was deleted")
    if status.get("phase") in ("Failed", "Succeeded"):
        ended = (c["state"]["terminated"] for c in containers if "terminated" in c["state"])
        return Status("failed", _words(status) or _words(next(ended, {})) or "the pod ended")
    if status.get("phase") == "Running" and status.get("podIP"):
        # An admission webhook may have added containers.
        limits = _ours(pod["spec"]["containers"]).get("resources", {}).get("limits", {})
        return Status(
            "running",
            address=status["podIP"],
            image_id=_ours(containers).get("imageID", ""),
            limits=tuple(f"{key}: {limits[key]}" for key in ("cpu", "memory") if key in limits),
        )
    for waiting in (c["state"]["waiting"] for c in containers if "waiting" in c["state"]):
        reason = waiting.get("reason")
        return Status(
            "unpulled" if reason in _PULLING else "failed" if reason in _HOPELESS else "starting",
            _words(waiting),
        )
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return Status("unscheduled", _words(condition))
    return Status("starting", "Pending")


def _ours(containers: Iterable[Any]) -> Any:
    return next((each for each in containers if each["name"] == CONTAINER), {})


def _words(part: Any) -> str:
    text = ": ".join(filter(None, (part.get("reason"), part.get("message"))))
    return " ".join(text.split())[:600].rstrip(".")


class Startup:
    """The latest status of each pod, by name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.statuses = dict.fromkeys(names, Status("starting", "Pending"))
        self._since = dict.fromkeys(self.statuses, 0.0)

    def update(self, name: str, status: Status, now: float) -> bool:
        """Take in a change. Says whether the pod has just begun to run."""
        old = self.statuses[name]
        if status.state != old.state:
            self._since[name] = now
        # "Back-off pulling image" takes the place of the registry's own answer.
        elif status.state == "unpulled" and len(status.said) < len(old.said):
            status = old
        self.statuses[name] = status
        return status.state == "running" and old.state != "running"

    def seconds_left(self, now: float) -> float:
        """How much longer it is worth waiting if nothing changes; infinity while pods start."""
        states = {status.state for status in self.statuses.values()}
        if "starting" in states:
            return float("inf")
        latest: dict[State, float] = {}
        for name, status in self.statuses.items():
            latest[status.state] = max(self._since[name], latest.get(status.state, 0))
        ends = [
            latest[state] + PATIENCE for state in ("unscheduled", "unpulled") if state in latest
        ]
        if states >= {"unpulled", "running"}:
            ends.append(max(latest["unpulled"], latest["running"]) + PULL_PATIENCE)
        return max(ends, default=now) - now
