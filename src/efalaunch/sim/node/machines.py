"""Every simulated node, as the account sees them."""

import contextlib
import logging
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from efalaunch.sim.contract import Cloud, Machine
from efalaunch.sim.node import cloudinit, disk, mishaps, strikes
from efalaunch.sim.node.alarms import Alarms
from efalaunch.sim.node.calls import CallServer
from efalaunch.sim.node.counters import Counters
from efalaunch.sim.node.gpus import Gpus
from efalaunch.sim.node.kernel import start_kernel
from efalaunch.sim.node.listeners import Listeners
from efalaunch.sim.node.network import Network
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.programs import dispatcher
from efalaunch.sim.node.shelf import Shelf
from efalaunch.sim.node.sshd import Sshd
from efalaunch.sim.node.systemd.manager import Systemd
from efalaunch.sim.node.turns import TURNS

#: How long user data may keep a node from answering. A real one answers while it still runs.
_USER_DATA_SECONDS = 10


class NodeHost:
    """Implements `contract.Machines`. Each node's disk is `workdir/nodes/<instance id>`."""

    def __init__(self, cloud: Cloud, workdir: Path, seed: int) -> None:
        self._workdir = workdir.resolve()
        self._seed = seed
        self._network = Network(cloud, self.halt)
        self._shelf = Shelf(self._workdir / "shelf")
        self._booter = ThreadPoolExecutor(1, "boot")
        self._alarms = Alarms()
        self._closed = False
        self._calls = CallServer(self._network.by_id, dispatcher(self._network, self._shelf))
        self._listeners = Listeners(self._accepted)
        self.port = self._network.port = self._listeners.port
        self._sshd = Sshd(self._network, seed)

    @property
    def ssh_commands(self) -> int:
        """Commands and shells that clients have started so far."""
        return self._sshd.commands

    @ssh_commands.setter
    def ssh_commands(self, count: int) -> None:
        self._sshd.commands = count

    def boot(self, machine: Machine) -> None:
        """Start a machine, or start a stopped one again. Returns at once."""
        _raise_file_limit()
        root = self._workdir / "nodes" / machine.instance_id
        node = self._network.by_id.get(machine.instance_id) or Node(machine, root, self._seed)
        with node.power_lock:
            if node.powered or self._closed:
                return
            node.machine = machine
            node.powered, node.frozen = True, False
            node.settled.clear()
            node.boots += 1
            self._network.attach(node)
            if node.answers:
                self._listeners.listen(node.address)
            TURNS.put_first(self._booter.submit(self._start, node, node.boots))

    def halt(self, instance_id: str) -> None:
        """Cut its power: its processes end and its connections drop. Safe to repeat."""
        if not (node := self._network.by_id.get(instance_id)):
            return
        with node.power_lock:
            if not node.powered:
                return
            node.powered = False
            if self._network.at(node.address) is node:
                self._listeners.forget(node.address)
            while node.on_halt:
                with contextlib.suppress(KeyError):
                    node.on_halt.pop()()
            node.processes.end_all()
            node.settled.set()

    def reboot(self, instance_id: str) -> None:
        """Restart it, keeping its disk."""
        if node := self._network.by_id.get(instance_id):
            with node.power_lock:
                if node.powered:
                    self.halt(instance_id)
                    self.boot(node.machine)

    def set_faults(
        self, instance_id: str, faults: frozenset[str], bad_paths: frozenset[int]
    ) -> None:
        """Change the faults of a machine that has booted. They show before this returns."""
        if node := self._network.by_id.get(instance_id):
            strikes.set_faults(node, faults, bad_paths, self._network, self._shelf.store)
            if node.answers:
                self._listeners.listen(node.address)

    def set_public_address(self, address: str, instance_id: str | None) -> None:
        """Point a loopback address at a machine, or at nothing."""
        if instance_id is None:
            self._network.public_addresses.pop(address, None)
            self._listeners.forget(address)
        else:
            self._network.public_addresses[address] = instance_id
            self._listeners.listen(address)

    def console_output(self, instance_id: str) -> str:
        """What it has printed on its serial console so far."""
        node = self._network.by_id.get(instance_id)
        return node.console if node else ""

    def open_ssh(self, instance_id: str) -> socket.socket:
        """A stream to its sshd that passes no security group. OSError if it does not answer."""
        node = self._network.by_id.get(instance_id)
        if not (node and node.answers):
            raise ConnectionRefusedError(f"{instance_id} does not answer")
        ours, theirs = socket.socketpair()
        self._sshd.serve(node, ours, "127.0.0.1")
        return theirs

    def close(self) -> None:
        """Halt everything."""
        if self._closed:
            return
        self._closed = True
        for instance_id in list(self._network.by_id):
            self.halt(instance_id)
        self._booter.shutdown(cancel_futures=True)
        self._alarms.close()
        self._listeners.close()
        self._calls.close()

    def _accepted(self, connection: socket.socket, address: str, source: str) -> None:
        node = self._network.at(address)
        cloud = self._network.cloud
        if node and node.answers and cloud.admits_ssh(source, node.machine.instance_id):
            self._sshd.serve(node, connection, source)
        else:
            connection.close()

    def _start(self, node: Node, boot: int) -> None:
        with node.power_lock:
            if not node.powered or node.boots != boot:
                return
            new_disk = not node.booted_at
            first = not node.provisioned and not (new_disk and node.has("no-datasource"))
            node.booted_at = time.time()
            try:
                if new_disk:
                    disk.install(node, self._shelf, self._calls.folder)
                if first:
                    node.provisioned = True
                    node.renew_host_keys()
                    cloudinit.install_login_key(node)
                start_kernel(node, self._shelf.store)
                node.counters, node.gpus = Counters(node), Gpus(node)
            except Exception:
                # Most likely the real disk is full. Nobody else would see the executor's error.
                logging.getLogger(__name__).exception("%s did not boot", node.machine.instance_id)
                self.halt(node.machine.instance_id)
                return
            node.systemd = Systemd(node, self._alarms, partial(self._shut_down, node))
            node.processes.allow()
        threading.Thread(target=self._start_services, args=(node, boot, first), daemon=True).start()

    def _start_services(self, node: Node, boot: int, first: bool) -> None:
        if not first:
            node.systemd.start_enabled()
        if node.provisioned:
            run = partial(cloudinit.run_user_data, node, first=first)
            user_data = threading.Thread(target=run, daemon=True)
            user_data.start()
            user_data.join(_USER_DATA_SECONDS)
        if first:
            mishaps.booted(node)
        if node.boots == boot:
            node.console += cloudinit.console_text(node, new_keys=first or not node.provisioned)
            node.settled.set()

    def _shut_down(self, node: Node, restart: bool) -> None:
        instance_id = node.machine.instance_id
        if restart:
            self.reboot(instance_id)
        else:
            self.halt(instance_id)
            self._network.cloud.powered_off(instance_id)


def _raise_file_limit() -> None:
    """Each node needs several descriptors. By now the user's command has its own, lower limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
