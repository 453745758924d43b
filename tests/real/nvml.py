"""NVIDIA's own nvidia-smi, over GPUs that are lines in a file. nvml.c reads them."""

import re
import shutil
from functools import cache
from pathlib import Path

from tests.real import fetch

#: The Debian release that has each driver.
DRIVERS = {"535": "bookworm", "550": "trixie"}
#: NVML's errors.
NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, TIMEOUT, LOST, NEEDS_RESET = 3, 4, 9, 10, 15, 16
MISMATCH, UNKNOWN = 18, 999
#: NVML's states of registration with the fabric manager.
NO_FABRIC, NOT_STARTED, IN_PROGRESS, COMPLETED = range(4)

#: A healthy GPU of a P5, under load.
H100 = {
    "count": 8, "name": "NVIDIA H100 80GB HBM3", "architecture": 9, "memory_mib": 81559,
    "vbios": "96.00.BC.00.01", "mig": 0, "generation": 5, "width": 16, "pid": 0,
    "ecc": 1, "corrected": 0, "uncorrected": 0, "remap_pending": 0, "remap_failed": 0,
    "links": 18, "links_down": 0, "link_mbps": 26562, "crc_errors": 0,
    "fabric_state": COMPLETED, "utilization": 100, "temperature": 45, "reasons": 0,
}  # fmt: skip


def _packages(driver):
    return fetch.debian("nvidia-smi", "libnvidia-ml-dev", suite=DRIVERS[driver]) / "usr"


def _program(driver):
    return _packages(driver) / "lib/nvidia/current/nvidia-smi"


@cache
def _library():
    source = Path(__file__).with_name("nvml.c")
    programs, headers = [_program(driver) for driver in DRIVERS], _packages("550") / "include"

    def build(folder):
        wanted = b"".join(program.read_bytes() for program in programs)
        calls = {name.decode() for name in re.findall(rb"(?<=\0)nvml[A-Z]\w+(?=\0)", wanted)}
        calls -= set(re.findall(r"\w+", source.read_text()))
        stubs = (f"-Wl,--defsym={name}=not_supported" for name in sorted(calls))
        options = ("-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers}")
        fetch.run("cc", *options, "-o", folder / "libnvidia-ml.so.1", source, *stubs)

    return fetch.cached("nvml", source.read_text(), build) / "libnvidia-ml.so.1"


class MockGpus:
    """Puts `folder`/nvidia-smi in place. `seen_as` is the folder's path for those who run it."""

    def __init__(self, folder, driver, *, seen_as=None, number=0, **differences):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(_program(driver), folder / "nvidia-smi.real")
        shutil.copy(_library(), folder)
        here = seen_as or folder
        (folder / "nvidia-smi").unlink(missing_ok=True)
        (folder / "nvidia-smi").write_text(
            f"#!/bin/sh\nexport LD_LIBRARY_PATH='{here}' MOCK_NVML='{here}/gpus'\n"
            f"exec '{here}/nvidia-smi.real' \"$@\"\n"
        )
        (folder / "nvidia-smi").chmod(0o755)
        self.version = re.search(
            rf"\0({driver}\.\d+\.\d+)\0".encode(), _program(driver).read_bytes()
        )[1].decode()
        self._healthy = _lines("*", H100 | {"driver": self.version} | differences)
        for gpu in range(8):
            uuid = f"GPU-{number:08x}-0000-4000-8000-{gpu:012x}"
            identity = {"bus": 0x53 + 0x11 * gpu, "uuid": uuid, "serial": f"165{number:09}{gpu}"}
            self._healthy += _lines(gpu, identity)
        self.mend()

    def set(self, gpu="*", **values):
        """Change one GPU, or all. A running nvidia-smi sees it at its next call."""
        self._write((self.folder / "gpus").read_text() + _lines(gpu, values))

    def mend(self):
        self._write(self._healthy)

    def _write(self, text):
        (self.folder / "gpus.new").write_text(text)
        (self.folder / "gpus.new").chmod(0o644)
        (self.folder / "gpus.new").replace(self.folder / "gpus")


def _lines(gpu, values):
    return "".join(f"{gpu} {key} {value}\n" for key, value in values.items())
