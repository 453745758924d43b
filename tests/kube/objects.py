"""Nodes and pods, as the API server sends them."""

from efalaunch.kube.nodes import EFA, GPU


def node(name, type="p5.48xlarge", gpus=8, efa=32, labels=(), ready="True", **spec):
    allocatable = {"hugepages-2Mi": "10256Mi", "memory": "2084636220Ki", "pods": "100"}
    allocatable |= {key: str(count) for key, count in ((GPU, gpus), (EFA, efa)) if count}
    labels = dict(labels) | ({"node.kubernetes.io/instance-type": type} if type else {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
        "status": {
            "allocatable": allocatable,
            "capacity": allocatable,
            "conditions": [{"type": "Ready", "status": ready, "message": "Kubelet stopped"}],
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
