"""The `docker` stand-in. Every node has two images, and a container outlives a killed client."""

import argparse
import contextlib
import hashlib
import os
import secrets
import shlex
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from efalaunch.sim.contract import Cloud
from efalaunch.sim.node.calls import CLIENT, PYTHON, Call, ExitError
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.shelf import Shelf
from efalaunch.sim.node.tree import Entry, Link, write_tree

#: By name, whether the EFA installer was run in it.
IMAGES = {"sim/train:efa": True, "sim/train:no-plugin": False}

_PACKAGES = "usr/lib/python3.12/site-packages"
_LIBRARIES = ("opt/amazon/ofi-nccl/lib", "opt/amazon/efa/lib")
_DAEMON = "Error response from daemon"


@dataclass
class _Container:
    node: Node
    labels: list[str]
    process: "subprocess.Popen[bytes]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExitError(125, f"docker: the simulated one does not take this: {message}")


def _parse(words: list[str], switches: str, valued: str, rest: str = "*") -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for names in switches.split():
        parser.add_argument(*names.split("/"), action="store_true")
    for names in valued.split():
        parser.add_argument(*names.split("/"), action="append", default=[])
    parser.add_argument("words", nargs=rest)
    return parser.parse_args(words)


class Docker:
    """The daemons of all the nodes."""

    def __init__(self, cloud: Cloud, shelf: Shelf) -> None:
        self._cloud, self._shelf = cloud, shelf
        self._containers: dict[str, _Container] = {}
        self._lock = threading.Lock()

    def run(self, call: Call) -> int:
        """One command of the client's."""
        command, *words = call.argv[1:] or [""]
        if command == "image" and words[:1] == ["inspect"]:
            return _inspect(call, words[1:])
        if command == "version":
            call.out("Docker version 28.5.1 (simulated)\n")
            return 0
        commands = {"pull": self._pull, "run": self._run, "ps": self._list, "rm": self._remove}
        if command not in commands:
            raise ExitError(1, f"docker: '{command}' is not a command of the simulated docker.")
        return commands[command](call, words)

    def _pull(self, call: Call, words: list[str]) -> int:
        name = "".join(_parse(words, "--quiet/-q", "").words)
        if name in IMAGES:
            return 0
        if self._cloud.has_internet(call.node.machine.instance_id):
            raise ExitError(1, f"{_DAEMON}: manifest for {name} not found: manifest unknown")
        raise ExitError(
            1,
            f"{_DAEMON}: Get: net/http: request canceled while waiting for connection "
            "(Client.Timeout exceeded while awaiting headers)",
        )

    def _living(self, node: Node) -> dict[str, _Container]:
        listed = list(self._containers.items())
        return {
            id: each for id, each in listed if each.node is node and each.process.poll() is None
        }

    def _list(self, call: Call, words: list[str]) -> int:
        filters = _parse(words, "--all/-a --quiet/-q", "--filter").filter
        wanted = {each.removeprefix("label=") for each in filters}
        for id, container in self._living(call.node).items():
            call.out(f"{id}\n" if wanted.issubset(container.labels) else "")
        return 0

    def _remove(self, call: Call, words: list[str]) -> int:
        options = _parse(words, "--force/-f --volumes/-v", "")
        for id in options.words:
            if not (container := self._living(call.node).get(id)):
                raise ExitError(1, f"{_DAEMON}: No such container: {id}")
            if not options.force:
                raise ExitError(1, f"{_DAEMON}: cannot remove container {id}: it is running")
            # The stand-in has no process namespace, so its first process has to end the others.
            container.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                container.process.wait(30)
            with contextlib.suppress(OSError):
                os.killpg(container.process.pid, signal.SIGKILL)
        return 0

    def _run(self, call: Call, words: list[str]) -> int:
        _, stdout, stderr = call.streams()
        valued = "--gpus --network --ipc --device --ulimit --label --mount --entrypoint --env/-e"
        options = _parse(words, "--rm --privileged --no-healthcheck", valued, argparse.REMAINDER)
        name, *argv = options.words or [""]
        if name not in IMAGES:
            raise ExitError(125, f"Unable to find image '{name}' locally")
        for mount in options.mount:
            source = dict(part.partition("=")[::2] for part in mount.split(",")).get("source", "")
            if not Path(source).exists():
                raise ExitError(
                    125, f"docker: {_DAEMON}: bind source path does not exist: {source}"
                )
        program, *arguments = [*options.entrypoint, *argv] or ["python3"]
        if program not in ("python3", "/usr/bin/python3"):
            reason = f'exec: "{program}": executable file not found in $PATH'
            raise ExitError(127, f"docker: {_DAEMON}: OCI runtime create failed: {reason}.")
        environment = _environment(call, self._unpack(call.node, name), options)
        process = call.node.processes.start(
            [PYTHON, *arguments],
            environment,
            cwd=call.node.root,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
        self._containers[secrets.token_hex(6)] = _Container(call.node, options.label, process)
        while process.poll() is None and not call.killed(0.05):
            pass
        code = process.returncode or 0
        return code if code >= 0 else 128 - code

    def _unpack(self, node: Node, name: str) -> Path:
        """The image's files, which are written when it first runs."""
        root, file = node.root / "var/lib/docker" / name.rpartition(":")[2], self._shelf.store.file
        tree: dict[str, Entry] = {
            f"{_PACKAGES}/torch/__init__.py": self._shelf.libexec / "image_torch.py.txt",
            f"{_PACKAGES}/torch/version.py": file("__version__ = '2.9.0+cu128'\ncuda = '12.8'\n"),
            f"{_PACKAGES}/nvidia/nccl/lib/libnccl.so.2": file("NCCL version 2.27.5+cuda12.9\n"),
        }
        if IMAGES[name]:
            tree[f"{_LIBRARIES[0]}/libnccl-net-ofi.so"] = file("aws-ofi-nccl 1.18.0\n")
            tree[f"{_LIBRARIES[0]}/libnccl-net.so"] = Link("libnccl-net-ofi.so")
            tree[f"{_LIBRARIES[1]}/libfabric.so.1"] = file("libfabric 2.4.0amzn1.0\n")
        with self._lock:
            if not root.exists():
                write_tree(root, tree)
        return root


def _inspect(call: Call, words: list[str]) -> int:
    options = _parse(words, "", "--format")
    for name in options.words:
        if name not in IMAGES:
            raise ExitError(1, f"{_DAEMON}: No such image: {name}")
        id = f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"
        call.out("".join(options.format or ["{{.Id}}"]).replace("{{.Id}}", id) + "\n")
    return 0


def _environment(call: Call, root: Path, options: argparse.Namespace) -> dict[str, str]:
    """The image's own, and what its `torch` has to know. Nothing comes from the client's."""
    devices = options.privileged or "/dev/infiniband" in options.device
    granted = {
        "gpus": options.gpus,
        "network": "host" in options.network,
        "efa": devices and not {"memlock=-1", "memlock=-1:-1"}.isdisjoint(options.ulimit),
    }
    facts = (call.node.root / ".sim/facts").read_text()
    calls = next(line for line in facts.splitlines() if line.startswith("sim_calls="))
    return {
        "EFALAUNCH_NODE_ROOT": str(call.node.root),
        "EFALAUNCH_IMAGE_ROOT": str(root),
        "LD_LIBRARY_PATH": ":".join(f"{root}/{folder}" for folder in _LIBRARIES),
        "PYTHONPATH": f"{root}/{_PACKAGES}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "SIM_CLIENT": str(CLIENT),
        "SIM_SOCKET": f"{shlex.split(calls)[0].partition('=')[2]}/socket",
        "SIM_HOSTNAME": call.node.hostname,
        "SIM_LACKS": ",".join(name for name, given in granted.items() if not given),
        **dict(setting.partition("=")[::2] for setting in options.env),
    }
