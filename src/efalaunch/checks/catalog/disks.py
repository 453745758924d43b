"""Storage: the instance's NVMe drives, and room for logs and for NCCL's shared memory."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks.catalog.host import HOST, expected_hardware
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Finding

#: AWS rounds the sizes that it publishes. One drive of eight missing leaves 87.5%.
MIN_NVME_SHARE = 0.93
MIN_TMP_MIB = 32
LOW_MIB = 1024

_SECTOR_BYTES = 512
_STORE, _EBS = "Instance Storage", "Elastic Block Store"
_DF_ROW = re.compile(r".*?\s([0-9]{1,20})\s+[0-9]+\s+([0-9]{1,20})\s+(?:[0-9]+%|-)\s")

# Drives are read from sysfs, since the DLAMI joins them under LVM, and others leave them unmounted.
_DRIVES_COMMAND = r"""
[ -d "$R/sys/block" ] || exit 1
for drive in "$R"/sys/block/nvme*; do
  [ -e "$drive/size" ] || continue
  case ${drive##*/} in nvme*c*n*) continue ;; esac
  size= model=
  read -r size <"$drive/size"
  read -r model <"$drive/device/model"
  printf '%s %s %s\n' "${drive##*/}" "$size" "$model"
done
"""
_SPACE_COMMAND = r"""
for place in /tmp /dev/shm; do
  text=$(df -Pk "$R$place") && printf '%s %s\n' "$place" "${text##*
}"
done
[ $? != 127 ] || exit 127
"""


class Drive(NamedTuple):
    """One NVMe namespace."""

    name: str
    gb: int
    model: str


def _parse_drives(output: Output) -> tuple[Drive, ...]:
    drives = []
    for line in output.succeeded():
        if not (row := re.fullmatch(r"(nvme\S+) ([0-9]{1,20}) (.*)", line)):
            raise output.unreadable(line)
        drives.append(Drive(row[1], whole_number(row[2]) * _SECTOR_BYTES // 10**9, row[3]))
    return tuple(drives)


def _parse_space(output: Output) -> dict[str, str]:
    """df's row for each place."""
    return {place: row for place, _, row in (x.partition(" ") for x in output.succeeded())}


DRIVES = Reading("drives", "/sys/block", _DRIVES_COMMAND, _parse_drives)
SPACE = Reading("space", "df", _SPACE_COMMAND, _parse_space)


def _judge_drives(node: Subject) -> Iterator[Finding]:
    hardware = expected_hardware(node)
    if not (hardware and hardware.nvme_gb):
        return
    drives, expected = node.probe[DRIVES], hardware.nvme_gb
    sizes = [drive.gb for drive in drives if _STORE in drive.model]
    if sum(sizes) >= MIN_NVME_SHARE * expected:
        return
    if not drives:
        raise UnknownError("/sys/block shows no NVMe drive, not even the root volume")
    others = [drive for drive in drives if _STORE not in drive.model and _EBS not in drive.model]
    if sum(sizes) + sum(drive.gb for drive in others) >= MIN_NVME_SHARE * expected:
        raise UnknownError(f"the model of {others[0].name} is not known ({others[0].model})")
    yield fault(
        "nvme-missing",
        f"The instance store has {sum(sizes):,} of {expected:,} GB, so a drive is missing.",
        "replace",
        "Replace the node.",
        [f"drives in GB: {', '.join(map(str, sizes)) or 'none'}"],
    )


def _free_mib(node: Subject, place: str) -> tuple[float, list[str]]:
    """The free space, and the evidence for it."""
    if (row := node.latest[SPACE].get(place)) is None:
        raise UnknownError(f"df gave no answer for {place}")
    if not (found := _DF_ROW.match(row)):
        raise not_understood("df", row)
    # A tmpfs with no size limit, or a ramfs, has 0 blocks and 0 available.
    free = int(found[2]) // 1024 if int(found[1]) else float("inf")
    return free, [f"{free} MiB free", row]


def _judge_tmp(node: Subject) -> Iterator[Finding]:
    free, evidence = _free_mib(node, "/tmp")
    remedy = "Free some space, or enlarge the root volume."
    if free < MIN_TMP_MIB:
        yield fault("disk-full", "/tmp has no room for the tests' logs.", "fix", remedy, evidence)
    elif free < LOW_MIB:
        yield warning("disk-low", "/tmp is nearly full.", remedy, evidence)


def _judge_shm(node: Subject) -> Iterator[Finding]:
    free, evidence = _free_mib(node, "/dev/shm")
    if free < LOW_MIB:
        yield warning(
            "shm-too-small",
            "/dev/shm has little room for NCCL's shared memory.",
            "Remove stale files from it, or enlarge it (in a container, with --shm-size).",
            evidence,
        )


NVME = Check(
    "the NVMe drives",
    (DRIVES, HOST),
    _judge_drives,
    {"nvme-missing": f"Error: under {MIN_NVME_SHARE:.0%} of the type's instance store."},
    needs_gpu=False,
)
TMP = Check(
    "free space in /tmp",
    (SPACE,),
    _judge_tmp,
    {
        "disk-full": f"Error: under {MIN_TMP_MIB} MiB free.",
        "disk-low": f"Warning: under {LOW_MIB:,} MiB free.",
    },
    needs_gpu=False,
)
TMP_AFTER = Check(
    "free space in /tmp after the tests",
    (SPACE,),
    _judge_tmp,
    TMP.rules,
    # Logs that did not fit leave the node unproven by themselves.
    decisive=False,
)
SHM = Check(
    "free space in /dev/shm",
    (SPACE,),
    _judge_shm,
    {"shm-too-small": f"Warning: under {LOW_MIB:,} MiB free."},
    decisive=False,
)
