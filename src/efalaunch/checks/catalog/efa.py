"""The EFA devices: that the driver and libfabric see them all, and that they can reach GPUs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks.catalog.host import HOST
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, whole_number
from efalaunch.model.findings import Finding
from efalaunch.util.text import natural_key, plural

ENUMERATION_WAIT = 15

#: Drivers before 2.17 lack those on retransmission and on remote events.
COUNTERS = (
    "tx_bytes",
    "rx_bytes",
    "tx_pkts",
    "retrans_pkts",
    "rx_drops",
    "retrans_timeout_events",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
)

_NO_DATA = 61
_DOMAIN = re.compile(r"domain: (\S+)-rdm\s*$")
_FIRST_DMABUF_KERNEL = (5, 12)

# Devices are told by PCI id, since p6-b200 lists ConnectX ones too. Port state is not read, since
# the driver hard-codes it. Only a function that is on the bus but has no device yet is waited for.
_DEVICES_COMMAND = rf"""
survey() {{
  awk -v names='{" ".join(COUNTERS)}' '
    function value(path,  text) {{
      if ((getline text < path) < 0) return "-"
      close(path); gsub(/ /, "_", text); return text
    }}
    BEGIN {{
      total = split(names, name, " ")
      for (i = 1; i < ARGC; i++) {{
        folder = ARGV[i]
        if (folder ~ "/pci/devices/[^/]*$") {{
          bus += (value(folder "/device") ~ /^0xefa/)
          continue
        }}
        if (value(folder "/device/device") !~ /^0xefa/) continue
        line = folder; sub(/.*\//, "", line); bound++
        line = line " " value(folder "/device/p2p") "/" value(folder "/device/gdr")
        for (n = 1; n <= total; n++) {{
          count = value(folder "/ports/1/hw_counters/" name[n])
          if (count ~ /^[0-9]+$/) line = line " " name[n] "=" count
        }}
        print "device", line
      }}
      print "on-bus", bus + 0
      exit (bound < bus ? 75 : 0)
    }}' "$R"/sys/bus/pci/devices/* "$R"/sys/class/infiniband/*
}}
tries={ENUMERATION_WAIT}
while text=$(survey); status=$?; [ $status = 75 ] && [ $tries -gt 0 ]; do
  tries=$((tries - 1))
  sleep 1
done
printf '%s\n' "$text"
[ $status = 75 ] || exit $status
"""

# From libfabric 2.0 the efa provider allocates memory on GPU 0 as it starts, unless FI_HMEM leaves
# CUDA out. That would disturb a running job, and the probe would find its own fi_info on the GPU.
_FI_INFO = 'PATH="$R/opt/amazon/efa/bin:$PATH"; export FI_HMEM=system; exec fi_info'


class Device(NamedTuple):
    """One EFA device."""

    #: Whether the driver found NVIDIA's peer-memory interface; None if it does not say.
    peer_memory: bool | None
    #: In the order of COUNTERS. None is a counter that the driver lacks.
    counters: tuple[int | None, ...]


class Devices(NamedTuple):
    """The devices that the driver has set up, and how many the PCI bus holds."""

    by_name: dict[str, Device]
    on_bus: int


def _device(peer: str, pairs: list[str]) -> Device:
    # Old drivers have a flag, gdr, in the place of p2p, which names the provider.
    provider, flag = peer.split("/")
    peer_memory = None if provider == flag == "-" else "NVIDIA" in provider or flag == "1"
    counts = dict(pair.split("=") for pair in pairs)
    return Device(
        peer_memory, tuple(whole_number(counts[c]) if c in counts else None for c in COUNTERS)
    )


def _parse_devices(output: Output) -> Devices:
    *rows, last = output.succeeded()
    found = {}
    for row in rows:
        kind, name, peer, *pairs = row.split()
        if kind != "device":
            raise ValueError(row)
        found[name] = _device(peer, pairs)
    by_name = {name: found[name] for name in sorted(found, key=natural_key)}
    return Devices(by_name, whole_number(last.removeprefix("on-bus ")))


def _parse_domains(output: Output) -> int:
    """How many devices libfabric can open. It lists each once for every fabric."""
    if output.status == _NO_DATA or f"fi_getinfo: -{_NO_DATA}" in "\n".join(output.lines):
        return 0
    if names := {found[1] for line in output.succeeded() if (found := _DOMAIN.search(line))}:
        return len(names)
    raise output.unreadable()


def _parse_version(output: Output) -> str:
    for line in output.succeeded():
        if found := re.match(r"libfabric: ([0-9]\S{0,40})", line):
            return found[1]
    raise output.unreadable()


DEVICES = Reading("efa", "the EFA driver", _DEVICES_COMMAND, _parse_devices, 45)
DOMAINS = Reading(
    "fi-info",
    "fi_info",
    # The user's own settings could hide devices, or bury the answer in log lines.
    f"unset FI_PROVIDER FI_LOG_LEVEL FI_EFA_IFACE; {_FI_INFO} -p efa -t FI_EP_RDM",
    _parse_domains,
    after=DEVICES,
)
LIBFABRIC_VERSION = Reading("libfabric", "fi_info", f"{_FI_INFO} --version", _parse_version)


def _device_count(node: Subject) -> list[int]:
    return [len(node.probe[DEVICES].by_name)]


def _judge_count(node: Subject) -> Iterator[Finding]:
    devices = node.probe[DEVICES]
    found = len(devices.by_name)
    usual = int(node.peers.usual(_device_count))
    expected = max(node.hardware.efa_devices if node.hardware else usual, devices.on_bus)
    if found >= max(expected, 1):
        return
    summary = f"Only {found} of {expected} EFA devices are present."
    if not found:
        summary = "The node has no EFA device" + (f", of {expected} expected." if expected else ".")
    evidence = [f"present: {', '.join(devices.by_name) or 'none'}"]
    if devices.on_bus > found:
        evidence.append(f"on the PCI bus: {devices.on_bus}")
    if devices.on_bus and not found:
        remedy = "The interfaces are attached, but the efa driver is not loaded. Install EFA."
        yield fault("efa-missing", summary, "fix", remedy, evidence)
    else:
        remedy = (
            "Replace the node. If it was launched with too few EFA interfaces, launch it again "
            "with one on every network card: they cannot be added while it runs."
        )
        yield fault("efa-missing", summary, "replace", remedy, evidence)


def _judge_provider(node: Subject) -> Iterator[Finding]:
    present = len(node.probe[DEVICES].by_name)
    if present and (usable := node.probe[DOMAINS]) < present:
        yield fault(
            "no-efa-provider",
            f"libfabric can use {usable} of the node's {plural(present, 'EFA device')}.",
            "fix",
            "Run `FI_LOG_LEVEL=warn fi_info -p efa` for the reason. Check that /dev/infiniband is "
            "open to this user, then run the EFA installer again.",
        )


def _judge_gpudirect(node: Subject) -> Iterator[Finding]:
    if not (node.hardware and node.hardware.gpudirect):
        return
    devices, host = node.probe[DEVICES].by_name, node.probe[HOST]
    kernel = tuple(int(part) for part in re.findall(r"[0-9]{1,4}", host.kernel or "")[:2])
    # The kernel's own efa driver has no peer-memory interface, and reaches GPUs through DMA-BUF.
    lacking = [
        name
        for name, device in devices.items()
        if device.peer_memory is False
        or (device.peer_memory is None and kernel < _FIRST_DMABUF_KERNEL)
    ]
    if lacking:
        yield warning(
            "gpudirect-support",
            "The EFA driver reports no direct path to GPU memory.",
            "Use the open NVIDIA driver and a current EFA installer. The NCCL logs decide whether "
            "GPUDirect works.",
            [f"without it: {', '.join(lacking)}"],
        )
    if not host.gdrcopy:
        yield warning(
            "gdrcopy-missing",
            "The GDRCopy module, gdrdrv, is not loaded, which slows small messages.",
            "Install GDRCopy, as the EFA guide for NCCL says.",
        )


COUNT = Check(
    "the EFA devices",
    (DEVICES,),
    _judge_count,
    {
        "efa-missing": "Error: none, or fewer than the type or the PCI bus has. A device that the "
        f"driver has yet to set up gets {ENUMERATION_WAIT} s."
    },
    needs_gpu=False,
)
PROVIDER = Check(
    "libfabric's EFA provider",
    (DEVICES, DOMAINS),
    _judge_provider,
    {"no-efa-provider": "Error: `fi_info` lists fewer devices than the driver."},
    needs_gpu=False,
)
GPUDIRECT = Check(
    "GPUDirect support",
    (DEVICES, HOST),
    _judge_gpudirect,
    {
        "gpudirect-support": "Warning: no path from EFA to GPU memory, on a GPUDirect type.",
        "gdrcopy-missing": "Warning: `gdrdrv` is not loaded, on a GPUDirect type.",
    },
    decisive=False,
)
