"""Changing the faults of a node that has booted, so that they show at once."""

from dataclasses import replace

from efalaunch.sim.node import kernel
from efalaunch.sim.node.counters import Counters
from efalaunch.sim.node.images import read_image
from efalaunch.sim.node.network import Network
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.tree import Store

_BOOT_SECONDS = 60
#: What a node works out once from its faults.
_DERIVED = ("efa_cards", "gpu_slots", "weak_gpu", "_cards_near")


def set_faults(
    node: Node, faults: frozenset[str], bad_paths: frozenset[int], network: Network, store: Store
) -> None:
    """Those that otherwise wait for a job strike now. A full disk stays full once cured."""
    node.settled.wait(_BOOT_SECONDS)
    with node.power_lock, node.lock:
        new, changed = faults - node.machine.faults, faults ^ node.machine.faults
        logged = kernel.log_lines(node)
        node.machine = replace(node.machine, faults=faults, bad_paths=bad_paths)
        node.struck = (node.struck & faults) | new
        for name in _DERIVED:
            vars(node).pop(name, None)
        image = read_image(node.machine.image_name)
        node.image = image.drifted() if node.has("version-drift") else image
        if not node.powered:
            return
        kernel.refresh(node, store, logged)
        if "efa-missing" in changed:
            kernel.reload_efa(node, store)
            node.counters = Counters(node)
        node.gpus._publish()
        if new & {"disk-full", "disk-fills"}:
            node.processes.fill_disk()
        if "freezes" in changed:
            node.frozen = "freezes" in new
        if node.frozen:
            node.processes.end_all()
        elif "freezes" in changed:
            node.processes.allow()
    if new & {"unreachable", "drop-connections"}:
        for drop in list(node.connections):
            drop()
    if "dies" in new:
        network.cut_power(node.machine.instance_id)
