"""The hardware of an instance type: DescribeInstanceTypes, plus what only the machine shows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GpuModel:
    """One GPU product. `busbw` is a one-node all-reduce's, in GB/s, at its largest sizes."""

    name: str
    memory_mib: int
    capability: str
    pcie_generation: int
    watts: int
    max_mhz: int
    busbw: float
    nvlinks: int = 0
    nvlink_rate: str = ""
    #: The lanes that EC2 wires it to, and the fewest that DCGM's diag-skus.yaml accepts.
    pcie_width: int = 16
    dcgm_width: int = 16


# One-node figures are published for the A100, H100, H200 and B200; the others are estimates.
_GPUS = {
    "V100": GpuModel("Tesla V100-SXM2-32GB", 32768, "7.0", 3, 300, 1530, 130, 6, "25.781"),
    "A100": GpuModel("NVIDIA A100-SXM4-40GB", 40960, "8.0", 4, 400, 1410, 236, 12, "25"),
    "A100-80": GpuModel("NVIDIA A100-SXM4-80GB", 81920, "8.0", 4, 400, 1410, 236, 12, "25"),
    "H100": GpuModel("NVIDIA H100 80GB HBM3", 81559, "9.0", 5, 700, 1980, 480, 18, "26.562"),
    "H200": GpuModel("NVIDIA H200", 143771, "9.0", 5, 700, 1980, 480, 18, "26.562"),
    "B200": GpuModel("NVIDIA B200", 183359, "10.0", 5, 1000, 1965, 752, 18, "53.125"),
    "B300": GpuModel("NVIDIA B300 SXM6 AC", 275040, "10.3", 6, 1100, 2032, 752, 18, "53.125"),
    "T4": GpuModel("Tesla T4", 15360, "7.5", 3, 70, 1590, 4, pcie_width=8, dcgm_width=8),
    "A10G": GpuModel("NVIDIA A10G", 23028, "8.6", 4, 300, 1710, 6, pcie_width=8, dcgm_width=8),
    "L4": GpuModel("NVIDIA L4", 23034, "8.9", 4, 72, 2040, 6, pcie_width=8),
    "L40S": GpuModel("NVIDIA L40S", 46068, "8.9", 4, 350, 2520, 12, dcgm_width=8),
    "RTX": GpuModel(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, "12.0", 5, 600, 2430, 40
    ),
}

_GPUDIRECT = re.compile(r"p4de?\.|p5e?n?\.48|p[6-9]|g7e\.(12|24|48)x")
_NO_RDMA = ("p3dn.", "g4dn.", "g5.")


@dataclass(frozen=True)
class Hardware:
    """A healthy machine of one type."""

    instance_type: str
    architecture: str
    vcpus: int
    memory_mib: int
    disks_gb: tuple[int, ...]
    gpu: GpuModel | None
    gpus: int
    max_efa: int
    gbps: float

    @property
    def nvlinks(self) -> int:
        """Active links on each GPU. A lone GPU has nobody to link to."""
        return self.gpu.nvlinks if self.gpu and self.gpus > 1 else 0

    @property
    def nvswitch(self) -> bool:
        """Whether the board has switches that need this node's fabric manager."""
        return self.nvlinks >= 12 and self.gpus == 8

    @property
    def gpudirect(self) -> bool:
        """Whether EFA reads and writes GPU memory directly."""
        return bool(_GPUDIRECT.match(self.instance_type))

    @property
    def rdma_read(self) -> bool:
        """Whether its EFA devices can read remote memory."""
        return not self.instance_type.startswith(_NO_RDMA)

    @property
    def protocol(self) -> str:
        """The transport protocol that the NCCL plugin picks."""
        return "RDMA" if self.gpudirect and not self.instance_type.startswith("p4") else "SENDRECV"

    @property
    def connectx(self) -> int:
        """RDMA devices that are not EFA: the bridges that manage a Blackwell board's NVSwitches."""
        return 2 if self.instance_type.startswith("p6-b") else 0

    @property
    def efa_gbps(self) -> float:
        """One EFA device's share of the line rate."""
        return self.gbps / max(self.max_efa, 1)

    def gpu_bus(self, slot: int) -> int:
        """The PCI bus of a GPU."""
        return (0x53 + 0x11 * slot) % 0x100

    def efa_bus(self, card: int) -> int:
        """The PCI bus of an EFA device, just below that of the GPU whose switch it shares."""
        per_gpu = -(-max(self.max_efa, 1) // max(self.gpus, 1))
        return self.gpu_bus(card // per_gpu) - min(per_gpu, 0x40) + card % per_gpu


def read_hardware(info: Mapping[str, Any]) -> Hardware:
    """The machine behind an entry of DescribeInstanceTypes."""
    network = info.get("NetworkInfo", {})
    nvidia = [g for g in info.get("GpuInfo", {}).get("Gpus", []) if g["Manufacturer"] == "NVIDIA"]
    disks = info.get("InstanceStorageInfo", {}).get("Disks", [])
    arm = "arm64" in info.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
    name = info["InstanceType"]
    efas = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
    return Hardware(
        instance_type=name,
        architecture="aarch64" if arm else "x86_64",
        vcpus=info.get("VCpuInfo", {}).get("DefaultVCpus", 2),
        memory_mib=info.get("MemoryInfo", {}).get("SizeInMiB", 4096),
        disks_gb=tuple(disk["SizeInGB"] for disk in disks for _ in range(disk["Count"])),
        gpu=_gpu_model(nvidia[0]) if nvidia else None,
        gpus=sum(max(gpu.get("Count", 1), 1) for gpu in nvidia),
        # GB200's cards come in groups that share one 400 Gb/s link.
        max_efa=4 if name.startswith("p6e-gb200") else efas,
        gbps=_gigabits(network.get("NetworkPerformance", "")),
    )


def _gpu_model(gpu: Mapping[str, Any]) -> GpuModel:
    name, memory = gpu["Name"], gpu["MemoryInfo"]["SizeInMiB"]
    if name == "A100" and memory > 40960:
        name = "A100-80"
    key = "RTX" if name.startswith("RTX PRO 6000") else name.replace("GB200", "B200")
    return _GPUS.get(key) or GpuModel(
        f"NVIDIA {name}", memory, "10.0", 5, 700, 1980, 752, 18, "53.125"
    )


def _gigabits(performance: str) -> float:
    found = re.search(r"(?:(\d+)x )?([\d.]+) Gigabit", performance)
    return int(found[1] or 1) * float(found[2]) if found else 1.0
