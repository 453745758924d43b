"""The pod that each node gets."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from efalaunch.kube.nodes import CPU, MEMORY, KubeNode

#: A pod is named NAME-RUN-NUMBER.
NAME, CONTAINER = "efalaunch", "test"
#: On every pod of ours, and on those of one run.
OURS, RUN = ("app.kubernetes.io/managed-by", "efalaunch"), "efalaunch/run"
#: In the pod: a folder at the end of PATH, and the file that shows that we are still there.
TOOLS, HEARTBEAT = "/tmp/efalaunch-tools", "/tmp/efalaunch-heartbeat"
#: A pod ends after this many seconds without a heartbeat.
ORPHAN_SECONDS = 900

# As process 1 it has to handle SIGTERM itself, and its `wait` reaps what detached jobs leave.
_IDLE = f"""\
trap 'exit 0' TERM
idle=0
while [ $idle -lt {ORPHAN_SECONDS} ]; do
  sleep 10 & wait $!
  idle=$((idle + 10))
  if [ -e {HEARTBEAT} ]; then rm -f {HEARTBEAT}; idle=0; fi
done
"""


def hostnames(nodes: Sequence[str]) -> dict[str, str]:
    """NCCL's logs name hosts, and outlast the pods. So a pod takes its node's name where it can."""
    short = {node: node.partition(".")[0] for node in nodes}
    fitting = len(set(short.values())) == len(short) and all(len(n) < 64 for n in short.values())
    return short if fitting else {}


def pod_for(
    node: KubeNode,
    name: str,
    run: str,
    image: str,
    seconds: float,
    tolerated: Iterable[str],
    hostname: str | None = None,
) -> dict[str, Any]:
    """It idles on the node for at most `seconds`, holding all its GPUs and EFA devices."""
    requests = {resource: str(amount) for resource, amount in node.requests.items()}
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["sh", "-c", _IDLE],
        "resources": {
            "requests": requests,
            "limits": {key: amount for key, amount in requests.items() if key not in (MEMORY, CPU)},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]},
        },
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {OURS[0]: OURS[1], RUN: run, "sidecar.istio.io/inject": "false"},
            "annotations": {
                "linkerd.io/inject": "disabled",
                "karpenter.sh/do-not-disrupt": "true",
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            },
        },
        "spec": {
            "hostname": hostname or name,
            "containers": [container],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
            # With nodeName it would skip the scheduler, and could take what that has just promised.
            "affinity": {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}
                }
            },
            "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": math.ceil(seconds),
            "terminationGracePeriodSeconds": 2,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        },
    }
