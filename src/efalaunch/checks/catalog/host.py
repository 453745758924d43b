"""The machine itself: what it is, and the kernel limits that EFA depends on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from efalaunch.checks.catalog.settings import SETTINGS
from efalaunch.checks.check import Check, Subject, gap, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware

MIN_MEMLOCK_GIB = 16

# Nitro instances give their type and id in DMI, which any user can read.
_COMMAND = r"""
show() { line=; read -r line 2>/dev/null <"$R$2"; printf '%s %s\n' "$1" "$line"; }
printf 'root %s\nuser %s\n' "$R" "${USER:-${LOGNAME:-$(id -un)}}"
show hostname /proc/sys/kernel/hostname
show uptime /proc/uptime
show kernel /proc/sys/kernel/osrelease
show type /sys/devices/virtual/dmi/id/product_name
show id /sys/devices/virtual/dmi/id/board_asset_tag
show efa-driver /sys/module/efa/version
show efa-installer /opt/amazon/efa_installed_packages
[ ! -d "$R/sys/module/gdrdrv" ] || echo gdrcopy loaded
grep -hs -e '^HugePages_Total:' -e '^Max locked memory' "$R/proc/meminfo" "$R/proc/self/limits" || :
"""


@dataclass(frozen=True)
class Host:
    """What /proc and /sys say. None is what they did not."""

    root: str
    user: str
    hostname: str
    kernel: str | None
    instance_type: str | None
    instance_id: str | None
    efa_driver: str | None
    efa_installer: str | None
    gdrcopy: bool
    huge_pages: int | None
    #: The soft limit in bytes, or infinity.
    memlock: float | None
    #: The line of /proc/self/limits that gives it.
    memlock_line: str
    #: Seconds since boot.
    uptime: int | None


def _parse(output: Output) -> Host:
    said = {key: rest.strip() for key, _, rest in (x.partition(" ") for x in output.succeeded())}
    if "root" not in said:
        raise output.unreadable()

    def find(key: str, pattern: str) -> str | None:
        found = re.fullmatch(pattern, said.get(key, ""))
        return found[1] if found else None

    pages = find("HugePages_Total:", r"([0-9]+)")
    memlock = find("Max", r"locked memory +(unlimited|[0-9]{1,20}) .*")
    uptime = find("uptime", r"([0-9]{1,12})\..*")
    return Host(
        root=said["root"],
        user=said.get("user", ""),
        hostname=said.get("hostname", ""),
        kernel=said.get("kernel") or None,
        instance_type=find("type", r"([a-z][a-z0-9-]*\.[a-z0-9-]+)"),
        instance_id=find("id", r"(i-[0-9a-f]{8,17})"),
        efa_driver=said.get("efa-driver") or None,
        efa_installer=find("efa-installer", r"# EFA installer version: (\S+)"),
        gdrcopy="gdrcopy" in said,
        huge_pages=whole_number(pages) if pages else None,
        memlock=float(memlock.replace("unlimited", "inf")) if memlock else None,
        memlock_line=f"Max {said['Max']}" if "Max" in said else "",
        uptime=int(uptime) if uptime else None,
    )


HOST = Reading("host", "/proc and /sys", _COMMAND, _parse)


def _instance_type(node: Subject) -> list[str]:
    return list(filter(None, [node.probe[HOST].instance_type]))


def is_another_type(node: Subject) -> bool:
    """Whether the node says that it is not of the type that it is judged as."""
    host = node.probe.get(HOST)
    actual = host.instance_type if host else None
    return bool(actual and node.hardware and actual != node.hardware.instance_type)


def expected_hardware(node: Subject) -> Hardware | None:
    """What the node should have. The expectations for another type say nothing about it."""
    return None if is_another_type(node) else node.hardware


def _judge_type(node: Subject) -> Iterator[Finding]:
    if node.hardware is None:
        yield warning(
            "type-unknown",
            "The instance type is not known, so GPUs, EFA devices, NVLinks and PCIe were only "
            "compared between nodes. GPUDirect support and NVMe drives were not judged.",
            "Give --type, so that a fault that all nodes share is found too.",
        )
    actual = node.probe[HOST].instance_type
    usual = [name for name, _ in node.peers.tally(_instance_type).most_common(1)]
    if actual and actual != (
        expected := node.hardware.instance_type if node.hardware else usual[0]
    ):
        yield gap(
            "type-mismatch",
            f"The node is a {actual}, but was judged as a {expected}.",
            f"Verify each instance type on its own: this node with --type {actual}.",
            [f"/sys/devices/virtual/dmi/id/product_name: {actual}"],
        )


def _judge_memlock(node: Subject) -> Iterator[Finding]:
    limit, line = node.probe[HOST].memlock, node.probe[HOST].memlock_line
    if limit is None:
        raise not_understood("/proc", line) if line else UnknownError("/proc does not give it")
    if limit < MIN_MEMLOCK_GIB << 30:
        yield warning(
            "memlock",
            f"A process may lock only {limit / 1024:,.0f} KiB, so registering memory can fail.",
            "Set memlock to unlimited in /etc/security/limits.d, and LimitMEMLOCK for slurmd.",
            [line],
        )


def _judge_huge_pages(node: Subject) -> Iterator[Finding]:
    pages = node.probe[HOST].huge_pages
    if pages is None:
        raise UnknownError("/proc does not give it")
    settings = node.probe.get(SETTINGS) or ()
    declined = any((s.name, s.value) == ("FI_EFA_USE_HUGE_PAGE", "0") for s in settings)
    if not pages and not declined:
        yield warning(
            "huge-pages",
            "No huge pages are reserved, so libfabric falls back to slower, ordinary ones.",
            "Reserve them as the EFA installer does (5,128 of 2 MiB), or set "
            "FI_EFA_USE_HUGE_PAGE=0 if that is intended.",
            ["HugePages_Total: 0"],
        )


TYPE = Check(
    "the instance type",
    (HOST,),
    _judge_type,
    {
        "type-unknown": "Warning: no expectations exist, so nodes are compared with each other.",
        "type-mismatch": "Unproven: DMI names another type than the one judged.",
    },
    decisive=False,
    needs_gpu=False,
)
MEMLOCK = Check(
    "the locked-memory limit",
    (HOST,),
    _judge_memlock,
    {"memlock": f"Warning: under {MIN_MEMLOCK_GIB} GiB."},
    decisive=False,
    needs_gpu=False,
)
HUGE_PAGES = Check(
    "huge pages",
    (HOST, SETTINGS),
    _judge_huge_pages,
    {"huge-pages": "Warning: none reserved, unless `FI_EFA_USE_HUGE_PAGE=0` is set."},
    decisive=False,
    needs_gpu=False,
)
