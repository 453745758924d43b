"""Storage: the instance's NVMe drives, and room for logs and for NCCL's shared memory."""

import re
from collections.abc import Iterator

from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, whole_number
from efalaunch.model.findings import Finding

#: AWS rounds the sizes that it publishes. One drive of eight missing leaves 87.5%.
MIN_NVME_SHARE = 0.93
MIN_TMP_MIB = 32
LOW_MIB = 1024

_SECTOR_BYTES = 512
_DF_ROW = re.compile(r"(/tmp|/dev/shm) .*?\s[0-9]+\s+[0-9]+\s+([0-9]{1,20})\s+(?:[0-9]+%|-)\s")

# Drives are read from sysfs, since the DLAMI joins them under LVM, and others leave them unmounted.
_DRIVES_COMMAND = r"""
[ -d "$R/sys/block" ] || exit 1
for drive in "$R"/sys/block/nvme*; do
  [ -e "$drive/size" ] || continue
  case ${drive##*/} in nvme*c*n*) continue ;; esac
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


def _parse_drives(output: Output) -> tuple[int, ...]:
    """The sizes of the instance store's drives, in GB."""
    rows = (line.split(maxsplit=2) for line in output.succeeded())
    return tuple(
        whole_number(sectors) * _SECTOR_BYTES // 10**9
        for _name, sectors, model in rows
        if "Instance Storage" in model
    )


def _parse_space(output: Output) -> dict[str, int]:
    """Free MiB in each place."""
    rows = filter(None, map(_DF_ROW.match, output.succeeded()))
    return {row[1]: int(row[2]) // 1024 for row in rows}


DRIVES = Reading("drives", "/sys/block", _DRIVES_COMMAND, _parse_drives)
SPACE = Reading("space", "df", _SPACE_COMMAND, _parse_space)


def _judge_drives(node: Subject) -> Iterator[Finding]:
    if not (node.hardware and node.hardware.nvme_gb):
        return
    sizes, expected = node.probe[DRIVES], node.hardware.nvme_gb
    if sum(sizes) < MIN_NVME_SHARE * expected:
        yield fault(
            "nvme-missing",
            f"The instance store has {sum(sizes):,} of {expected:,} GB, so a drive is missing.",
            "replace",
            "Replace the node.",
            [f"drives in GB: {', '.join(map(str, sizes)) or 'none'}"],
        )


def _free_mib(node: Subject, place: str) -> int:
    space = node.latest[SPACE]
    if place not in space:
        raise UnknownError(f"df gave no answer for {place}")
    return space[place]


def _judge_tmp(node: Subject) -> Iterator[Finding]:
    free, remedy = _free_mib(node, "/tmp"), "Free some space, or enlarge the root volume."
    evidence = [f"{free} MiB free"]
    if free < MIN_TMP_MIB:
        yield fault("disk-full", "/tmp has no room for the tests' logs.", "fix", remedy, evidence)
    elif free < LOW_MIB:
        yield warning("disk-low", "/tmp is nearly full.", remedy, evidence)


def _judge_shm(node: Subject) -> Iterator[Finding]:
    if (free := _free_mib(node, "/dev/shm")) < LOW_MIB:
        yield warning(
            "shm-too-small",
            "/dev/shm has little room for NCCL's shared memory.",
            "Remove stale files from it, or enlarge it (in a container, with --shm-size).",
            [f"{free} MiB free"],
        )


NVME = Check(
    "the NVMe drives",
    (DRIVES,),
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
