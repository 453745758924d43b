"""What each generation of Deep Learning AMI installs, and where."""

import re
from dataclasses import dataclass, replace
from functools import cache


@cache
def release(version: str) -> tuple[int, ...]:
    """The numbers that a version starts with, for comparing."""
    found = re.match(r"[\d.]*\d", version)
    return tuple(map(int, found[0].split("."))) if found else ()


@dataclass(frozen=True)
class System:
    """An operating system."""

    id: str
    version: str
    pretty_name: str
    kernel: str
    user: str

    @property
    def lib(self) -> str:
        """The name of the EFA installer's library folders."""
        return "lib" if self.id == "ubuntu" else "lib64"


@dataclass(frozen=True)
class Torch:
    """A PyTorch environment. With `plugin`, it carries its own NCCL plugin."""

    prefix: str
    python: str
    version: str
    cuda: str
    nccl: str
    plugin: str | None = None


@dataclass(frozen=True)
class Image:
    """The software on a node. Paths are relative to its root.

    The defaults are the Base image of October 2026. Its release notes name neither NCCL nor
    nccl-tests, so each toolkit has the NCCL that was current when AWS added it.
    """

    system: System
    driver: str = "595.91.07"
    driver_cuda: str = "13.2"
    #: Each CUDA toolkit with its NCCL, and the one that /usr/local/cuda names.
    toolkits: tuple[tuple[str, str], ...] = (
        ("12.8", "2.26.2"),
        ("12.9", "2.27.7"),
        ("13.0", "2.28.3"),
        ("13.2", "2.29.7"),
    )
    default_cuda: str = "13.2"
    nccl_tests: str = "2.18.3"
    installer: str = "1.50.0"
    efa_driver: str = "3.3.0"
    libfabric: str = "2.6.0amzn1.0"
    plugin: str = "1.21.1"
    plugin_prefix: str = "opt/amazon/ofi-nccl"
    open_mpi: tuple[tuple[str, str], ...] = (("openmpi", "4.1.7"), ("openmpi5", "5.0.9"))
    programs: tuple[str, ...] = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")
    torch: Torch | None = None
    dcgm: str | None = "4.7.0"

    @property
    def from_2023(self) -> bool:
        """Whether this is the Amazon Linux 2 generation."""
        return self.plugin_prefix == "opt/aws-ofi-nccl"

    @property
    def plugin_lib(self) -> str:
        """The folder of the NCCL plugin."""
        return f"{self.plugin_prefix}/{'lib' if self.from_2023 else self.system.lib}"

    def drifted(self) -> "Image":
        """The same image after someone put an older driver and EFA installer on it."""
        if self.from_2023:
            return replace(
                self, driver="535.43.02", installer="1.22.1", libfabric="1.17.1", plugin="1.7.0-aws"
            )
        return replace(
            self, driver="595.71.05", installer="1.47.0", libfabric="2.4.0amzn1.0", plugin="1.18.0"
        )


_SYSTEMS = {
    "Amazon Linux 2023": System(
        "amzn", "2023", "Amazon Linux 2023.12", "6.12.103-127.188.amzn2023", "ec2-user"
    ),
    "Amazon Linux 2": System("amzn", "2", "Amazon Linux 2", "5.10.186-179.751.amzn2", "ec2-user"),
    "Ubuntu 26.04": System("ubuntu", "26.04", "Ubuntu 26.04.1 LTS", "7.0.0-1014-aws", "ubuntu"),
    "Ubuntu 24.04": System("ubuntu", "24.04", "Ubuntu 24.04.5 LTS", "7.0.0-1014-aws", "ubuntu"),
    "Ubuntu 20.04": System("ubuntu", "20.04", "Ubuntu 20.04.6 LTS", "5.15.0-1084-aws", "ubuntu"),
    "Ubuntu": System("ubuntu", "22.04", "Ubuntu 22.04.5 LTS", "6.8.0-1066-aws", "ubuntu"),
}


def read_image(name: str) -> Image:
    """The software of the image with this name. An unknown name gets the Base image's.

    A name that holds `NCCL 2.30.7`, say, is the Base image with that NCCL in every toolkit.
    """
    system = next((s for label, s in _SYSTEMS.items() if label in name), _SYSTEMS["Ubuntu"])
    if system.version == "2":
        return Image(
            system,
            driver="535.54.03",
            driver_cuda="12.2",
            toolkits=(("12.1", "2.18.3"),),
            default_cuda="12.1",
            nccl_tests="2.13.6",
            installer="1.24.1",
            efa_driver="2.4.1",
            libfabric="1.18.1",
            plugin="1.7.1-aws",
            plugin_prefix="opt/aws-ofi-nccl",
            open_mpi=(("openmpi", "4.1.5"),),
            programs=("all_reduce", "all_gather", "reduce_scatter"),
            torch=Torch("opt/conda/envs/pytorch", "3.10", "2.0.1", "12.1", "2.18.3", "1.7.1-aws"),
            dcgm=None,
        )
    if torch := re.search(r"PyTorch (\d+\.\d+)", name):
        recent = release(torch[1]) >= (2, 13)
        cuda, nccl, own = ("13.0", "2.28.3", "2.29.7") if recent else ("12.9", "2.27.7", "2.27.5")
        python = "3.14" if system.version == "26.04" else "3.12"
        version = f"{torch[1]}.0+cu{cuda.replace('.', '')}"
        return Image(
            system,
            toolkits=((cuda, nccl),),
            default_cuda=cuda,
            torch=Torch("opt/pytorch", python, version, cuda, own),
        )
    base = Image(system)
    if named := re.search(r"NCCL (\d+\.\d+\.\d+)", name):
        return replace(base, toolkits=tuple((cuda, named[1]) for cuda, _ in base.toolkits))
    return base
