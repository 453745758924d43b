"""One simulated machine: who it is, what it holds, and whether it has power."""

import base64
import io
import itertools
import random
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from efalaunch.sim.contract import Machine
from efalaunch.sim.node.hardware import read_hardware
from efalaunch.sim.node.images import read_image
from efalaunch.sim.node.processes import Processes

#: The real limit cannot be raised without root, so bash at least reports the DLAMI's.
_ULIMIT = '() { case "$*" in -l|-[HS]l|"-"[HS]" -l") echo unlimited;; "-l "*) ;; *) builtin ulimit "$@";; esac; }'  # noqa: E501


class Chassis:
    """A machine whose disk is the folder `root`, without the parts that each boot makes."""

    def __init__(self, machine: Machine, root: Path, seed: int) -> None:
        self.machine = machine
        self.root = root
        self.root_text = str(root)
        self.seed = seed
        self.hardware = read_hardware(machine.type_info)
        image = read_image(machine.image_name)
        self.image = image.drifted() if self.has("version-drift") else image
        self.user = image.system.user
        self.home = root / "home" / self.user
        self.processes = Processes(
            root, disk_may_fill=self.has("disk-full") or self.has("disk-fills")
        )
        self.powered = False
        #: Set once booting has ended, however it ended.
        self.settled = threading.Event()
        self.booted_at = 0.0
        self.boots = 0
        self.console = ""
        #: Whether a boot has found the metadata service, and so installed the key and user data.
        self.provisioned = False
        #: Held while the power changes.
        self.power_lock = threading.RLock()
        #: Held while a job changes the node's files.
        self.lock = threading.RLock()
        #: What to undo when the power goes: connections, timers, waiting stand-ins.
        self.on_halt: set[Callable[[], object]] = set()
        #: Connections that have not yet authenticated.
        self.startups = 0
        #: Its jobs that crossed the network.
        self.jobs_run = 0
        #: The nccl-tests jobs that it has been part of, and its SSH commands.
        self.jobs_begun = 0
        self.commands = itertools.count()
        #: Those of its faults that wait for a moment, and whose moment has come.
        self.struck: set[str] = set()
        #: It has power, and does and says nothing.
        self.frozen = False
        #: What cuts each of its SSH connections.
        self.connections: set[Callable[[], object]] = set()
        #: Ids for the ranks that are only acted out.
        self.new_pid = itertools.count(self.dice("pid").randrange(3000, 9000)).__next__

    def has(self, fault: str) -> bool:
        """Whether it suffers from this fault."""
        return fault in self.machine.faults

    def dice(self, *purpose: object) -> random.Random:
        """Random numbers that depend only on the seed, the launch order and the purpose."""
        return random.Random(repr((self.seed, self.machine.index, *purpose)))

    @property
    def address(self) -> str:
        """The primary private address."""
        return self.machine.addresses[0]

    @cached_property
    def hostname(self) -> str:
        """The short host name, as EC2 makes it."""
        return "ip-" + self.address.replace(".", "-")

    @property
    def answers(self) -> bool:
        """Whether it can be reached over the network."""
        return self.powered and not (self.frozen or self.has("unreachable"))

    @cached_property
    def interfaces(self) -> dict[str, str]:
        """The address of each network interface, the primary first."""
        hardware = self.hardware
        return {
            f"eth{card}" if self.image.from_2023 else f"enp{hardware.efa_bus(card) - 8}s0": address
            for card, address in enumerate(self.machine.addresses)
        }

    @cached_property
    def efa_cards(self) -> tuple[int, ...]:
        """The cards whose EFA device came up."""
        cards = list(range(self.machine.efa_interfaces))
        if cards and self.has("efa-missing"):
            cards.remove(self.dice("efa").choice(cards))
        return tuple(cards)

    @cached_property
    def gpu_slots(self) -> tuple[int, ...]:
        """The slots whose GPU the driver found."""
        slots = list(range(self.hardware.gpus))
        if slots and self.has("gpu-missing"):
            slots.remove(self.dice("gpu").choice(slots))
        return tuple(slots)

    @cached_property
    def weak_gpu(self) -> int:
        """The index of the GPU that shows any fault that belongs to one GPU."""
        return self.dice("weak").randrange(max(len(self.gpu_slots), 1))

    def cards_near(self, slot: int) -> tuple[int, ...]:
        """The working EFA cards on a GPU's PCIe switch."""
        return self._cards_near[slot]

    def cards_used(self, index: int) -> tuple[int, ...]:
        """The EFA cards that carry a GPU's traffic. One that has none nearby borrows one."""
        return self.cards_near(self.gpu_slots[index]) or (
            self.efa_cards[index % len(self.efa_cards)],
        )

    @cached_property
    def _cards_near(self) -> list[tuple[int, ...]]:
        gpus, cards = self.hardware.gpus, max(self.hardware.max_efa, self.machine.efa_interfaces)
        firsts = [slot * cards // gpus for slot in range(gpus + 1)]
        return [
            tuple(card for card in range(first, max(last, first + 1)) if card in self.efa_cards)
            for first, last in itertools.pairwise(firsts)
        ]

    def efa_name(self, card: int) -> str:
        """The name of a card's RDMA device."""
        return f"rdmap{self.hardware.efa_bus(card)}s0"

    def nvlinks_up(self, index: int) -> int:
        """How many of a GPU's NVLinks are active."""
        down = 2 if self.has("nvlink") and index == self.weak_gpu else 0
        return max(self.hardware.nvlinks - down, 0)

    @property
    def fabric_manager(self) -> str:
        """The state of its systemd unit, which has nothing to do without NVSwitches."""
        if not self.hardware.nvswitch:
            return "inactive"
        return "failed" if self.has("fabric-manager") else "active"

    def renew_host_keys(self) -> None:
        """As cloud-init does when it takes the machine for a new instance."""
        vars(self).pop("host_keys", None)

    @cached_property
    def host_keys(self) -> tuple[paramiko.PKey, ...]:
        """sshd's keys, which last as long as the disk."""
        text = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        ed25519 = paramiko.Ed25519Key.from_private_key(io.StringIO(text.decode()))
        return paramiko.ECDSAKey.generate(), ed25519

    @cached_property
    def environment(self) -> dict[str, str]:
        """What sshd gives a command: none of the paths that only login shells get."""
        return {
            "HOME": str(self.home),
            "USER": self.user,
            "LOGNAME": self.user,
            "SHELL": "/bin/bash",
            "TZ": "UTC0",
            "PATH": f"{self.root}/usr/local/bin:{self.root}/usr/bin",
            "TMPDIR": f"{self.root}/tmp",
            "EFALAUNCH_NODE_ROOT": str(self.root),
            "BASH_FUNC_ulimit%%": _ULIMIT,
        }

    @property
    def root_environment(self) -> dict[str, str]:
        """What cloud-init and systemd give a command."""
        return {**self.environment, "USER": "root", "LOGNAME": "root", "HOME": f"{self.root}/root"}

    def authorizes(self, user: str, key: bytes) -> bool:
        """Whether sshd lets this public key log in as this user."""
        if user != self.user:
            return False
        path = self.home / ".ssh/authorized_keys"
        try:
            # StrictModes: sshd ignores a file that others could have written.
            if (path.stat().st_mode | path.parent.stat().st_mode) & 0o002:
                return False
            lines = path.read_bytes().splitlines()
        except OSError:
            return False
        wanted = base64.b64encode(key)
        return any(wanted in line.split() for line in lines if not line.lstrip().startswith(b"#"))
