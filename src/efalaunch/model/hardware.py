"""What an instance type should have, including facts that DescribeInstanceTypes does not give."""

from dataclasses import dataclass
from difflib import get_close_matches

from efalaunch.errors import UsageError

#: GB/s each way on one NVLink, by family, where switches give every pair of GPUs all their links.
_NVLINK_GBS = {
    **dict.fromkeys(("p4d", "p4de", "p5", "p5e", "p5en"), 25.0),
    **dict.fromkeys(("p6-b200", "p6-b300", "p6e-gb200"), 50.0),
}


@dataclass(frozen=True)
class Hardware:
    """The expectations for one node. None means that we do not know, so it is not judged."""

    instance_type: str
    #: NVIDIA GPUs only.
    gpus: int
    efa_devices: int
    #: The node's line rate in each direction.
    gbps: float | None
    gpudirect: bool = False
    #: Links per GPU; 0 on types without NVLink.
    nvlinks: int | None = None
    #: Whether an NVSwitch fabric needs the fabric manager on this node.
    nvswitch: bool = False
    pcie_generation: int | None = None
    nvme_gb: int | None = None

    @property
    def line_rate(self) -> float | None:
        """GB/s in each direction."""
        return None if self.gbps is None else self.gbps / 8

    # These follow from the type's name, so that they also hold for the Hardware of a stored run.

    @property
    def family(self) -> str:
        """The type without its size, such as p5en."""
        return self.instance_type.partition(".")[0]

    @property
    def nvlink_rate(self) -> float | None:
        """GB/s in each direction between a GPU and the NVLink switches; None without switches."""
        per_link = _NVLINK_GBS.get(self.family)
        return self.nvlinks * per_link if self.nvlinks and per_link else None

    @property
    def paired_gpus(self) -> bool:
        """Whether each PCIe switch holds two GPUs and two of NCCL's network devices."""
        return self.family in ("p5en", "p6-b200")


_TYPES = (
    Hardware("p3dn.24xlarge", 8, 1, 100, nvlinks=6, pcie_generation=3, nvme_gb=1800),
    Hardware("p4d.24xlarge", 8, 4, 400, True, 12, True, 4, 8000),
    Hardware("p4de.24xlarge", 8, 4, 400, True, 12, True, 4, 8000),
    Hardware("p5.4xlarge", 1, 1, 100, nvme_gb=3800),
    Hardware("p5.48xlarge", 8, 32, 3200, True, 18, True, 5, 30400),
    Hardware("p5e.48xlarge", 8, 32, 3200, True, 18, True, 5, 30400),
    Hardware("p5en.48xlarge", 8, 16, 3200, True, 18, True, 5, 30400),
    Hardware("p6-b200.48xlarge", 8, 8, 3200, True, 18, True, 5, 30400),
    Hardware("p6-b300.48xlarge", 8, 16, 6400, True, 18, True, None, 30400),
    Hardware("p6e-gb200.36xlarge", 4, 4, 1600, True, 18),
    Hardware("g4dn.8xlarge", 1, 1, 50, nvlinks=0, nvme_gb=900),
    Hardware("g4dn.12xlarge", 4, 1, 50, nvlinks=0, nvme_gb=900),
    Hardware("g4dn.16xlarge", 1, 1, 50, nvlinks=0, nvme_gb=900),
    Hardware("g4dn.metal", 8, 1, 100, nvlinks=0, nvme_gb=1800),
    Hardware("g5.8xlarge", 1, 1, 25, nvlinks=0, nvme_gb=900),
    Hardware("g5.12xlarge", 4, 1, 40, nvlinks=0, nvme_gb=3800),
    Hardware("g5.16xlarge", 1, 1, 25, nvlinks=0, nvme_gb=1900),
    Hardware("g5.24xlarge", 4, 1, 50, nvlinks=0, nvme_gb=3800),
    Hardware("g5.48xlarge", 8, 1, 100, nvlinks=0, nvme_gb=7600),
    Hardware("g6.8xlarge", 1, 1, 25, nvlinks=0, nvme_gb=900),
    Hardware("g6.12xlarge", 4, 1, 40, nvlinks=0, nvme_gb=3760),
    Hardware("g6.16xlarge", 1, 1, 25, nvlinks=0, nvme_gb=1880),
    Hardware("g6.24xlarge", 4, 1, 50, nvlinks=0, nvme_gb=3760),
    Hardware("g6.48xlarge", 8, 1, 100, nvlinks=0, nvme_gb=7520),
    Hardware("gr6.8xlarge", 1, 1, 25, nvlinks=0, nvme_gb=900),
    Hardware("g6e.8xlarge", 1, 1, 25, nvlinks=0, nvme_gb=900),
    Hardware("g6e.12xlarge", 4, 1, 100, nvlinks=0, nvme_gb=3800),
    Hardware("g6e.16xlarge", 1, 1, 35, nvlinks=0, nvme_gb=1900),
    Hardware("g6e.24xlarge", 4, 2, 200, nvlinks=0, nvme_gb=3800),
    Hardware("g6e.48xlarge", 8, 4, 400, nvlinks=0, nvme_gb=7600),
    Hardware("g7.8xlarge", 1, 1, 100, nvlinks=0, nvme_gb=930),
    Hardware("g7.12xlarge", 2, 1, 175, nvlinks=0, nvme_gb=1900),
    Hardware("g7.24xlarge", 4, 1, 350, nvlinks=0, nvme_gb=3800),
    Hardware("g7.metal", 8, 2, 700, nvlinks=0, nvme_gb=7600),
    Hardware("g7.48xlarge", 8, 2, 700, nvlinks=0, nvme_gb=7600),
    Hardware("g7e.8xlarge", 1, 1, 100, nvlinks=0, nvme_gb=1900),
    Hardware("g7e.12xlarge", 2, 1, 400, gpudirect=True, nvlinks=0, nvme_gb=3800),
    Hardware("g7e.24xlarge", 4, 2, 800, gpudirect=True, nvlinks=0, nvme_gb=7600),
    Hardware("g7e.48xlarge", 8, 4, 1600, gpudirect=True, nvlinks=0, nvme_gb=15200),
)

KNOWN_HARDWARE = {hardware.instance_type: hardware for hardware in _TYPES}


def known_hardware(instance_type: str) -> Hardware:
    """The built-in expectations, for commands that do not ask AWS."""
    name = instance_type.strip().lower().removeprefix("ml.")
    if name in KNOWN_HARDWARE:
        return KNOWN_HARDWARE[name]
    near = get_close_matches(name, KNOWN_HARDWARE, n=1)
    raise UsageError(
        f"{instance_type[:60]!r} is not an EFA GPU type that efalaunch knows.",
        f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(KNOWN_HARDWARE)}.",
    )
