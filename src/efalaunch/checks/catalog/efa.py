"""The EFA devices: that the driver and libfabric see them all, and that they can reach GPUs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks.catalog.host import HOST, expected_hardware, is_another_type
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list, natural_key, plural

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

_NO_DATA = re.compile(r"fi_getinfo: -61\b")
_DOMAIN = re.compile(r"domain: (\S+)-(rdm|dgrm)\s*$")
_DEVICE = re.compile(r"device (\S+) (?:-|(\S*))/(?:-|([^\s/]*))((?: \w+=[0-9]{1,20})*)\s*")
_FIRST_DMABUF_KERNEL = (5, 12)

# Devices are told by PCI id or driver, since p6-b200 lists ConnectX ones too. Port state is not
# read, since the driver hard-codes it. Only a function that is on the bus but has no device yet is
# waited for.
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
        if (value(folder "/device/device") !~ /^0xefa/ &&
            value(folder "/device/uevent") != "DRIVER=efa") continue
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

    #: The driver's file `p2p`, which names the peer-memory provider. None where it has none.
    p2p: str | None
    #: The flag `gdr`, which old drivers have in its place.
    gdr: str | None
    #: In the order of COUNTERS. None is a counter that the driver lacks.
    counters: tuple[int | None, ...]


class Devices(NamedTuple):
    """The devices that the driver has set up, and how many the PCI bus holds."""

    by_name: dict[str, Device]
    on_bus: int


class Domains(NamedTuple):
    """What `fi_info` lists for the efa provider."""

    #: The devices that libfabric can open.
    names: frozenset[str]
    #: Why it lists none.
    refusal: tuple[str, ...] = ()
    #: A domain that is named in no way that we know.
    unknown: str | None = None

    @property
    def usable(self) -> int:
        """How many devices libfabric can open."""
        return len(self.names)


def _parse_devices(output: Output) -> Devices:
    *rows, last = output.succeeded()
    found = {}
    for row in rows:
        if not (device := _DEVICE.fullmatch(row)):
            raise output.unreadable(row)
        name, p2p, gdr, pairs = device.groups()
        words = pairs.replace("=", " ").split()
        counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        found[name] = Device(p2p, gdr, tuple(map(counts.get, COUNTERS)))
    by_name = {name: found[name] for name in sorted(found, key=natural_key)}
    return Devices(by_name, whole_number(last.removeprefix("on-bus ")))


def _parse_domains(output: Output) -> Domains:
    """libfabric lists each device once for every fabric."""
    if _NO_DATA.search("\n".join(output.lines)):
        return Domains(frozenset(), refusal=tuple(output.lines[-3:]))
    names, unknown = set(), None
    for line in [line for line in output.succeeded() if "domain:" in line]:
        if found := _DOMAIN.search(line):
            names |= {found[1]} if found[2] == "rdm" else set()
        else:
            unknown = line.strip()
    if not names:
        raise output.unreadable(unknown)
    return Domains(frozenset(names), unknown=unknown)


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
    if is_another_type(node):
        expected = devices.on_bus
    else:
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
    present = node.probe[DEVICES].by_name
    if not present or (domains := node.probe[DOMAINS]).usable >= len(present):
        return
    if domains.unknown:
        raise not_understood("fi_info", domains.unknown)
    absent = name_list((name for name in present if name not in domains.names), 8)
    listed = [f"domain: {name}-rdm" for name in sorted(domains.names, key=natural_key)]
    yield fault(
        "no-efa-provider",
        f"libfabric can use {domains.usable} of the node's {plural(len(present), 'EFA device')}.",
        "fix",
        "Run `FI_LOG_LEVEL=warn fi_info -p efa` for the reason. Check that /dev/infiniband is "
        "open to this user, then run the EFA installer again.",
        domains.refusal or [f"fi_info does not list {absent}", *listed],
    )


def _without_gpudirect(device: Device, kernel: str | None) -> str | None:
    """What shows that the device has no path to GPU memory, if anything does."""
    if "NVIDIA" in (device.p2p or "") or device.gdr == "1":
        return None
    if device.p2p or device.gdr not in (None, "0"):
        raise UnknownError(f"the EFA driver names an unknown provider ({device.p2p or device.gdr})")
    if device.p2p is not None or device.gdr is not None:
        return "p2p is empty" if device.gdr is None else "gdr is 0"
    # The kernel's own efa driver has no peer-memory interface, and reaches GPUs through DMA-BUF.
    if not (release := re.match(r"([0-9]{1,4})\.([0-9]{1,4})", kernel or "")):
        raise UnknownError(f"the kernel's release was not understood ({kernel or 'none'})")
    if (int(release[1]), int(release[2])) < _FIRST_DMABUF_KERNEL:
        return f"no p2p file, and kernel {kernel} has no DMA-BUF for RDMA"
    return None


def _judge_gpudirect(node: Subject) -> Iterator[Finding]:
    hardware = expected_hardware(node)
    if not (hardware and hardware.gpudirect):
        return
    devices, host = node.probe[DEVICES].by_name, node.probe[HOST]
    lacking = [
        f"{name}: {reason}"
        for name, device in devices.items()
        if (reason := _without_gpudirect(device, host.kernel))
    ]
    if lacking:
        yield warning(
            "gpudirect-support",
            "The EFA driver reports no direct path to GPU memory.",
            "Use the open NVIDIA driver and a current EFA installer. The NCCL logs decide whether "
            "GPUDirect works.",
            lacking,
        )
    if not host.gdrcopy:
        yield warning(
            "gdrcopy-missing",
            "The GDRCopy module, gdrdrv, is not loaded, which slows small messages.",
            "Install GDRCopy, as the EFA guide for NCCL says.",
            ["/sys/module/gdrdrv does not exist"],
        )


COUNT = Check(
    "the EFA devices",
    (DEVICES, HOST),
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
