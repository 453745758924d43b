"""Nodes and pods, as the API server sends them."""

from datetime import UTC, datetime

from efalaunch.kube.nodes import EFA, GPU


def node(name, type="p5.48xlarge", gpus=8, efa=32, labels=(), ready="True", since=0, **spec):
    """`since` is when it became ready, in seconds after 1970."""
    allocatable = {"hugepages-2Mi": "10256Mi", "memory": "2084636220Ki", "pods": "100"}
    allocatable["cpu"] = "191450m"
    became = datetime.fromtimestamp(since, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    condition = {"type": "Ready", "status": ready, "message": "Kubelet stopped"}
    allocatable |= {key: str(count) for key, count in ((GPU, gpus), (EFA, efa)) if count}
    labels = dict(labels) | ({"node.kubernetes.io/instance-type": type} if type else {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
        "status": {
            "allocatable": allocatable,
            "capacity": dict(allocatable),
            "conditions": [condition | {"lastTransitionTime": became}],
        },
    }


def pod(name, node, requests, **spec):
    resources = {"requests": requests, "limits": requests}
    container = {"name": "main", "image": "localhost/train:cpu", "resources": resources}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "efalaunch"},
        "spec": {"nodeName": node, "containers": [container], **spec},
    }
