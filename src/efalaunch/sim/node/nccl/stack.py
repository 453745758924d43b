"""The libraries that a process would load on a node, and the network that NCCL then picks."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from efalaunch.sim.node.images import release
from efalaunch.sim.node.node import Node

#: `efa` and `tcp` are libfabric's providers, under the plugin; `socket` is NCCL's own.
Transport = Literal["efa", "tcp", "socket"]

_NODES_AN_ULTRASERVER = 18


@dataclass(frozen=True)
class Library:
    """A shared library, and the version that its text gives."""

    path: str
    version: str


@dataclass(frozen=True, eq=False)
class Stack:
    """What all the ranks that share a node and an environment have in common."""

    node: Node
    env: Mapping[str, str]
    nccl: Library
    plugin_name: str
    plugin: Library | None
    #: What the loader could not find, when it could not load the plugin.
    lacking: str | None
    libfabric: Library | None
    #: The interface for bootstrap and sockets, if NCCL_SOCKET_IFNAME leaves one.
    interface: str | None

    def nccl_from(self, *version: int) -> bool:
        """Whether NCCL is this version or later."""
        return release(self.nccl.version) >= version

    def plugin_from(self, *version: int) -> bool:
        """Whether the plugin is loaded, and this version or later."""
        return bool(self.plugin and release(self.plugin.version) >= version)

    @cached_property
    def uneven_rails(self) -> bool:
        """Whether the plugin refuses to start because one GPU has fewer devices than the rest."""
        node = self.node
        uneven = len({len(node.cards_near(slot)) for slot in node.gpu_slots}) > 1
        return uneven and node.hardware.protocol == "RDMA" and not self.plugin_from(1, 15)

    @cached_property
    def provider(self) -> Transport | None:
        """The provider with which the plugin starts, if it starts."""
        wanted = self.env.get("FI_PROVIDER", "efa")
        if not self.plugin:
            return None
        if "efa" in wanted.split(",") and self.node.efa_cards:
            return None if self.uneven_rails else "efa"
        return "tcp" if wanted.startswith(("tcp", "sockets")) else None

    @cached_property
    def network(self) -> str | None:
        """The name of NCCL's network, or None if NCCL_NET names one that is not there."""
        wanted = self.env.get("NCCL_NET", "").lower()
        names = ["AWS Libfabric"]
        if self.plugin_from(1, 13):
            names = ["Libfabric", "AWS Libfabric", "OFI"]
        offered = [*(names if self.provider else ()), "Socket"]
        return next((name for name in offered if wanted in ("", name.lower())), None)

    @cached_property
    def transport(self) -> Transport:
        """What carries its bytes to other nodes."""
        return "socket" if self.network == "Socket" else self.provider or "socket"

    @cached_property
    def gpudirect(self) -> bool:
        """Whether its network channels skip host memory."""
        off = self.env.get("NCCL_NET_GDR_LEVEL") in ("0", "LOC") or self.node.has("gdr-off")
        return self.transport == "efa" and self.node.hardware.gpudirect and not off

    @property
    def paired_gpus(self) -> bool:
        """Whether each PCIe switch holds two GPUs and two of the plugin's network devices."""
        return self.node.hardware.instance_type.startswith(("p5en.", "p6-b200."))

    @property
    def ultraserver(self) -> int | None:
        """The UltraServer over whose NVLink it may reach other nodes. They fill in launch order."""
        wanted = (
            self.env.get("NCCL_MNNVL_ENABLE") != "0" and self.env.get("NCCL_P2P_DISABLE") != "1"
        )
        if wanted and self.node.hardware.instance_type.startswith("p6e-gb"):
            return self.node.machine.index // _NODES_AN_ULTRASERVER
        return None

    @property
    def loops_back(self) -> bool:
        """Whether even GPUs of one node must talk over the network."""
        return self.env.get("NCCL_P2P_DISABLE") == self.env.get("NCCL_SHM_DISABLE") == "1"


def find_library(name: str, folders: Sequence[str]) -> Library | None:
    """The first file of this name in these folders. Its version is the last word in it."""
    for path in [name] if "/" in name else (f"{folder}/{name}" for folder in folders):
        with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return Library(path, os.fsdecode(file.read(200).split()[-1]))
    return None


def library_path(node: Node, env: Mapping[str, str]) -> list[str]:
    """The folders of LD_LIBRARY_PATH that are on this node."""
    folders = env.get("LD_LIBRARY_PATH", "").split(":")
    return [folder for folder in folders if folder.startswith(f"{node.root}/")]


def load_stack(node: Node, env: Mapping[str, str], nccl: Library, folders: Sequence[str]) -> Stack:
    """Start NCCL in a process that looks for libraries in these folders."""
    env = {**_configured(node), **env}
    choice = env.get("NCCL_NET_PLUGIN")
    name = "libnccl-net.so"
    if choice:
        name = choice if ".so" in choice else f"libnccl-net-{choice}.so"
    plugin = find_library(name, folders)
    libfabric = find_library("libfabric.so.1", folders)
    lacking = name if not plugin else "libfabric.so.1" if not libfabric else None
    if not lacking and node.has("plugin-missing"):
        # The file is in place, so only loading it shows the fault.
        lacking = "libhwloc.so.15"
    interface = next(iter(matching_interfaces(node, env.get("NCCL_SOCKET_IFNAME", ""))), None)
    return Stack(node, env, nccl, name, None if lacking else plugin, lacking, libfabric, interface)


def matching_interfaces(node: Node, setting: str) -> list[str]:
    """NCCL_SOCKET_IFNAME: prefixes, exact after `=`, and those to leave out after `^`."""
    if not setting:
        return list(node.interfaces)
    negated = setting.startswith("^")
    exact = setting.removeprefix("^").startswith("=")
    names = tuple(setting.removeprefix("^").removeprefix("=").split(","))
    return [
        name
        for name in ("lo", *node.interfaces)
        if (name in names if exact else name.startswith(names)) != negated
    ]


def _configured(node: Node) -> dict[str, str]:
    settings: dict[str, str] = {}
    for path in (f"{node.root}/etc/nccl.conf", f"{node.home}/.nccl.conf"):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:  # noqa: PTH123
            settings.update(re.findall(r"^(\w+)=(.*)$", file.read(), re.MULTILINE))
    return settings
