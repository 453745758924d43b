"""What a node's kernel shows, afresh at each boot: /sys, /proc, its log and its modules."""

import os
import shutil
import time
import uuid

from efalaunch.sim.node.node import Node
from efalaunch.sim.node.tree import Entry, Link, Store, write_file, write_tree

_VOLATILE = ("sys", "proc", "run", "tmp", "dev/shm", ".sim/boot")
_LIMITS = """\
Limit                     Soft Limit           Hard Limit           Units
Max stack size            unlimited            unlimited            bytes
Max open files            1024                 1048576              files
Max locked memory         unlimited            unlimited            bytes
"""
_PCI_IDS = {"p3dn": "0xefa0", "p4d": "0xefa0", "p4de": "0xefa0", "g4dn": "0xefa0", "g5": "0xefa0"}


def start_kernel(node: Node, store: Store) -> None:
    """Replace everything that does not survive a reboot."""
    if node.boots > 1:
        for name in _VOLATILE:
            shutil.rmtree(node.root / name, ignore_errors=True)
    hardware = node.hardware
    tree: dict[str, Entry] = {
        **dict.fromkeys((*_VOLATILE, "run/systemd/system", "sys/class/infiniband")),
        "sys/block": Link(store.tree(_block_devices(node))),
        "sys/class/dmi/id": Link("../../devices/virtual/dmi/id"),
        "sys/devices/virtual/dmi/id/sys_vendor": store.file("Amazon EC2\n"),
        "sys/devices/virtual/dmi/id/product_name": store.file(f"{hardware.instance_type}\n"),
        "sys/devices/virtual/dmi/id/board_asset_tag": f"{node.machine.instance_id}\n",
        "proc/meminfo": store.file(_meminfo(node)),
        # It stands still. A reboot takes no time here, so it has to show as less than the wait.
        "proc/uptime": store.file("60.00 9000.00\n" if node.boots == 1 else "0.50 75.00\n"),
        "proc/self/limits": store.file(_LIMITS),
        "proc/net/route": _routes(node),
        "proc/sys/kernel/hostname": f"{node.hostname}\n",
        "proc/sys/kernel/osrelease": store.file(f"{node.image.system.kernel}\n"),
        "proc/sys/kernel/random/boot_id": f"{uuid.uuid4()}\n",
        ".sim/boot/kernel-log": _log(node),
        ".sim/boot/interfaces": "".join(f"{n} {a}\n" for n, a in node.interfaces.items()),
        **_fault_states(node, store),
        **_network_devices(node, store),
    }
    write_tree(node.root, tree)


def _fault_states(node: Node, store: Store) -> dict[str, Entry]:
    return {
        "sys/module": Link(store.tree(_modules(node))),
        ".sim/boot/fabric-manager": store.file(f"{node.fabric_manager}\n"),
        ".sim/boot/efa": "".join(f"{node.efa_name(card)}\n" for card in node.efa_cards),
    }


def refresh(node: Node, store: Store, logged: list[str]) -> None:
    """Show faults that changed since it had logged these lines. A cure wipes its lines."""
    states = _fault_states(node, store)
    for name in states:
        (node.root / name).unlink()
    write_tree(node.root, states)
    lines, log = log_lines(node), node.root / ".sim/boot/kernel-log"
    if any(line.startswith("NVRM") and line not in lines for line in logged):
        write_file(log, _log(node))
    else:
        stamp = f"[{60 + time.time() - node.booted_at:12.6f}]"
        new = "".join(f"{stamp} {line}\n" for line in lines if line not in logged)
        write_file(log, new, os.O_APPEND)


def reload_efa(node: Node, store: Store) -> None:
    """List the RDMA devices afresh, without their counters."""
    for name in ("sys/class/infiniband", "sys/class/net", "sys/devices/efa-ports"):
        shutil.rmtree(node.root / name, ignore_errors=True)
    write_tree(node.root, {"sys/class/infiniband": None, **_network_devices(node, store)})


def _network_devices(node: Node, store: Store) -> dict[str, Entry]:
    """Every RDMA device but for its `ports`, which hold the counters."""
    hardware = node.hardware
    device_id = _PCI_IDS.get(hardware.instance_type.partition(".")[0], "0xefa1")
    efa = _pci_function(store, "efa", "0x1d0f", device_id, "NVIDIA" if hardware.gpudirect else "")
    ena = store.tree({"operstate": "up\n", "mtu": "9001\n", "type": "1\n"})
    tree: dict[str, Entry] = {f"sys/class/net/{name}": Link(ena) for name in node.interfaces}
    tree["sys/class/net/lo"] = Link(store.tree({"operstate": "unknown\n", "mtu": "65536\n"}))
    for card in node.efa_cards:
        tree[f"sys/class/infiniband/{node.efa_name(card)}/device"] = efa
    for number in range(hardware.connectx):
        name = f"sys/class/infiniband/ibp{115 + number}s0f0"
        tree[f"{name}/device"] = _pci_function(store, "mlx5_core", "0x15b3", "0x1021", None)
        ports = {"1/state": "4: ACTIVE\n", "1/rate": "100 Gb/sec (2X HDR)\n"}
        tree[f"{name}/ports"] = Link(store.tree(ports | {"1/hw_counters/out_of_buffer": "0\n"}))
    return tree


def _pci_function(store: Store, driver: str, vendor: str, device: str, p2p: str | None) -> Link:
    files: dict[str, Entry] = {
        f"drivers/{driver}": None,
        "function/driver": Link(f"../drivers/{driver}"),
        "function/vendor": f"{vendor}\n",
        "function/device": f"{device}\n",
        "function/uevent": f"DRIVER={driver}\nPCI_ID={vendor[2:].upper()}:{device[2:].upper()}\n",
    }
    if p2p is not None:
        files["function/p2p"] = f"{p2p}\n"
    return Link(store.tree(files) / "function")


def _block_devices(node: Node) -> dict[str, Entry]:
    disks = [(300 << 30, "Amazon Elastic Block Store")]
    disks += [(gb * 10**9, "Amazon EC2 NVMe Instance Storage") for gb in node.hardware.disks_gb]
    tree: dict[str, Entry] = {}
    for number, (size, model) in enumerate(disks):
        tree[f"nvme{number}n1/size"] = f"{size // 512}\n"
        tree[f"nvme{number}n1/device/model"] = f"{model:40}\n"
    return tree


def _modules(node: Node) -> dict[str, Entry]:
    tree: dict[str, Entry] = dict.fromkeys(("ena", "ib_core", "ib_uverbs"))
    tree["efa/version"] = f"{node.image.efa_driver}g\n"
    if node.hardware.gpus:
        tree |= dict.fromkeys(("nvidia_uvm", "gdrdrv", "efa_nv_peermem"))
        tree["nvidia/version"] = f"{node.image.driver}\n"
    return tree


def _meminfo(node: Node) -> str:
    total = node.hardware.memory_mib * 1000
    pages = 5128 if node.efa_cards else 0
    return (
        f"MemTotal:       {total} kB\n"
        f"MemFree:        {total * 97 // 100} kB\n"
        f"MemAvailable:   {total * 98 // 100} kB\n"
        f"HugePages_Total:{pages:8}\n"
        f"HugePages_Free: {pages:8}\n"
        "Hugepagesize:       2048 kB\n"
    )


def _routes(node: Node) -> str:
    first, second, third, _ = map(int, node.address.split("."))
    subnet = f"{third & 0xE0:02X}{second:02X}{first:02X}"
    rows = ["Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"]
    for metric, name in enumerate(node.interfaces, 1):
        rows.append(f"{name}\t00000000\t01{subnet}\t0003\t0\t0\t{metric}00\t00000000\t0\t0\t0")
    for metric, name in enumerate(node.interfaces, 1):
        rows.append(f"{name}\t00{subnet}\t00000000\t0001\t0\t0\t{metric}00\t00E0FFFF\t0\t0\t0")
    return "\n".join(rows) + "\n"


def _log(node: Node) -> str:
    return "".join(f"[{n * 0.731907:12.6f}] {line}\n" for n, line in enumerate(log_lines(node)))


def log_lines(node: Node) -> list[str]:
    """What it has logged since it booted, given its faults."""
    hardware, image = node.hardware, node.image
    lines = [
        f"Linux version {image.system.kernel}",
        f"DMI: Amazon EC2 {hardware.instance_type}/, BIOS 1.0 10/16/2017",
    ]
    for card in range(node.machine.efa_interfaces):
        function = f"efa 0000:{hardware.efa_bus(card):02x}:00.0"
        if card in node.efa_cards:
            lines.append(f"{function} efa_{card}: IB device registered")
    if hardware.gpus:
        lines.append(f"NVRM: loading NVIDIA UNIX Open Kernel Module  {image.driver}  Release Build")
    for slot in set(range(hardware.gpus)) - set(node.gpu_slots):
        lines.append(f"NVRM: GPU 0000:{hardware.gpu_bus(slot):02x}:00.0: RmInitAdapter failed!")
    if node.has("xid") and node.gpu_slots:
        lines += _xids(node)
    return lines


def _xids(node: Node) -> list[str]:
    """Blackwell loses an NVLink, and goes on to log milder errors. Others lose their firmware."""
    hardware = node.hardware
    start = f"NVRM: Xid (PCI:0000:{hardware.gpu_bus(node.gpu_slots[node.weak_gpu]):02x}:00):"
    if hardware.nvlinks and hardware.gpu and hardware.gpu.capability.startswith("10."):
        return [
            f"{start} 149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x00000000)",
            f"{start} 149, NETIR_BER_EVENT Nonfatal XC0 i0 Link 03 (0x00086226 0x00000001)",
        ]
    return [
        f"{start} 119, pid=2210, name=nvidia-smi, Timeout after 6s of waiting for RPC response "
        f"from GPU{node.weak_gpu} GSP! Expected function 76 (GSP_RM_CONTROL) (0x20803032 0x58c)."
    ]
