"""The program and environment that a node's ranks get for a benchmark."""

import re
from collections.abc import Mapping
from importlib.resources import files
from posixpath import basename

from efalaunch.errors import UsageError
from efalaunch.jobs.job import Launch
from efalaunch.model.hardware import Hardware
from efalaunch.model.toolchain import Toolchain
from efalaunch.nccl.catalog import Benchmark, split_width
from efalaunch.nccl.sizing import Sizing

_OURS = ("NCCL_DEBUG_FILE", "NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK", "EFALAUNCH_JOB")


def check_environment(environment: Mapping[str, str]) -> None:
    """Refuse the variables through which the tests gather their evidence."""
    for name in _OURS:
        if name in environment:
            raise UsageError(f"--env cannot set {name}: the tests set it.", "Leave it out.")


def logging_environment(tools: Toolchain, *, logged: bool = True) -> dict[str, str]:
    """What every NCCL job needs: to use EFA, a log that proves it, and one bootstrap interface."""
    environment = {"NCCL_DEBUG": "INFO" if logged else "WARN", "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV"}
    # In an UltraServer NVLink joins the nodes, and would carry the job in place of EFA.
    environment["NCCL_MNNVL_ENABLE"] = "0"
    if tools.interface:
        # Without the "=", NCCL takes a prefix, and eth1 would also match eth10.
        environment["NCCL_SOCKET_IFNAME"] = f"={tools.interface}"
    return environment


def benchmark_launch(
    benchmark: Benchmark,
    sizing: Sizing,
    tools: Toolchain,
    hardware: Hardware | None,
    *,
    gpus: int,
    logged: bool,
    overrides: Mapping[str, str] | None = None,
) -> Launch:
    """Current plugins choose their own settings, so only old ones are given any.

    `overrides` are the user's variables, which the runner sets on top of these.
    """
    environment = logging_environment(tools, logged=logged)
    if tools.library_path:
        environment["LD_LIBRARY_PATH"] = ":".join(tools.library_path)
    if tools.plugin and basename(tools.plugin).startswith("libnccl-net-ofi."):
        environment["NCCL_NET_PLUGIN"] = "ofi"
    plugin, libfabric = _version(tools.plugin_version), _version(tools.libfabric_version)
    if plugin and plugin <= (1, 5):
        environment |= {"FI_PROVIDER": "efa", "NCCL_PROTO": "simple"}
    old = (plugin and plugin < (1, 7)) or (libfabric and libfabric < (1, 18))
    if old and hardware and hardware.gpudirect:
        # On types without RDMA read this setting aborts the job.
        environment["FI_EFA_USE_DEVICE_RDMA"] = "1"
    if benchmark.split:
        environment |= _split(benchmark, gpus, split_width(hardware, gpus), overrides or {})
    return Launch((f"{tools.tests_dir}/{benchmark.program}", *sizing.arguments()), environment)


def torch_files() -> dict[str, str]:
    """What a `torch_launch` needs in the folder that it runs in."""
    return {"torch_perf.py": files(__package__).joinpath("torch_perf.py.txt").read_text()}


def torch_launch(
    benchmark: Benchmark,
    sizing: Sizing,
    tools: Toolchain,
    hardware: Hardware | None,
    *,
    gpus: int,
    logged: bool,
    overrides: Mapping[str, str] | None = None,
) -> Launch:
    """The same benchmark through PyTorch, as an interpreter's arguments.

    It gets no help in finding libraries, so that it loads what training would.
    """
    environment = logging_environment(tools, logged=logged)
    if benchmark.split:
        environment |= _split(benchmark, gpus, split_width(hardware, gpus), overrides or {})
    return Launch(("torch_perf.py", "nccl", benchmark.collective, *sizing.arguments()), environment)


def _split(
    benchmark: Benchmark, gpus: int, width: int, overrides: Mapping[str, str]
) -> dict[str, str]:
    if gpus & (gpus - 1):
        return {"NCCL_TESTS_SPLIT": f"MOD {gpus}"}
    if width == 1 or benchmark.collective == "alltoall":
        return {"NCCL_TESTS_SPLIT_MASK": hex(gpus - width)}
    # With two GPUs from a node, a tree's bus bandwidth is up to 1.5 times what the network carried.
    if overrides.get("NCCL_ALGO", "ring").lower() == "ring":
        return {"NCCL_TESTS_SPLIT_MASK": hex(gpus - width), "NCCL_ALGO": "Ring"}
    return {"NCCL_TESTS_SPLIT_MASK": hex(gpus - 1)}


def _version(text: str | None) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", text or "")
    return (int(found[1]), int(found[2])) if found else None
