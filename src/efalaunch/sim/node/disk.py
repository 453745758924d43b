"""A node's root volume, laid out as its image has it."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from efalaunch.sim.node.calls import CLIENT, PYTHON
from efalaunch.sim.node.images import Image, Torch, release
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.shelf import Shelf
from efalaunch.sim.node.tree import Entry, Link, write_tree

_FOLDERS = "root etc/systemd/system usr/local/bin var/log var/tmp var/lib/cloud/instance"
_AWS_CHANNEL = "https://aws-ml-conda.s3.us-west-2.amazonaws.com"
_PROFILE = """\
unset BASH_ENV ENV
for script in "$EFALAUNCH_NODE_ROOT"/etc/profile.d/*.sh; do . "$script"; done
unset script
[ -z "${PS1-}" ] || PS1="$USER@$(hostname -s):\\w$ "
"""


def install(node: Node, shelf: Shelf, calls: Path) -> None:
    """Write the disk of a node that has never booted."""
    image = node.image
    tree: dict[str, Entry] = {
        **dict.fromkeys((*_FOLDERS.split(), f"home/{node.user}")),
        ".sim/facts": _facts(node, shelf, calls),
        "usr/bin": Link(shelf.bin),
        "etc/hostname": f"{node.hostname}\n",
        "etc/os-release": shelf.store.file(_os_release(image)),
        "etc/profile": _PROFILE,
        "etc/profile.d/dlami.sh": _login_paths(image),
        **_efa_software(image, shelf),
        **_cuda_software(image, shelf),
    }
    if image.torch:
        tree |= torch_software(image.torch, shelf)
    if image.from_2023:
        tree["opt/conda/bin/conda"] = shelf.libexec / "call"
        tree["opt/conda/envs/pytorch/conda-meta/pytorch.json"] = conda_record(
            "pytorch", "2.0.1", "aws_py3.10_cuda12.1_0", _AWS_CHANNEL
        )
    if image.dcgm:
        tree["usr/local/bin/dcgmi"] = shelf.libexec / "call"
    write_tree(node.root, tree)


def _facts(node: Node, shelf: Shelf, calls: Path) -> str:
    """What the stand-ins that are shell scripts know of their node."""
    image, hardware = node.image, node.hardware
    facts = {
        "python": PYTHON,
        "client": CLIENT,
        "calls": calls,
        "libexec": shelf.libexec,
        "setsid": shelf.setsid,
        "hostname": node.hostname,
        "addresses": " ".join(node.machine.addresses),
        "user": node.user,
        "os": image.system.id,
        "kernel": image.system.kernel,
        "architecture": hardware.architecture,
        "vcpus": hardware.vcpus,
        "libfabric": image.libfabric,
        **dict(image.open_mpi),
    }
    return "".join(f"sim_{name}={shlex.quote(str(value))}\n" for name, value in facts.items())


def _library(shelf: Shelf, folder: str, name: str, version: str, text: str) -> dict[str, Entry]:
    """A shared library under its three names. Its text holds the version, as the binary does."""
    major = f"{name}.so.{version.partition('.')[0]}"
    return {
        f"{folder}/{name}.so.{version}": shelf.store.file(f"{text}\n"),
        f"{folder}/{major}": Link(f"{name}.so.{version}"),
        f"{folder}/{name}.so": Link(major),
    }


def _efa_software(image: Image, shelf: Shelf) -> dict[str, Entry]:
    lib = image.system.lib
    major, minor, *_ = release(image.libfabric)
    # libfabric's file version counts its interface revisions, not its releases.
    revision = f"1.{minor + (26 if major == 2 else 3)}.0"
    tree: dict[str, Entry] = {
        "opt/amazon/efa_installed_packages": shelf.store.file(_installed_packages(image)),
        "opt/amazon/efa/bin/fi_info": shelf.libexec / "fi_info",
        **_library(
            shelf, f"opt/amazon/efa/{lib}", "libfabric", revision, f"libfabric {image.libfabric}"
        ),
        f"{image.plugin_prefix}/share/aws-ofi-nccl/xml/p4d-24xl-topo.xml": shelf.store.file(
            '<system version="1"/>\n'
        ),
    }
    plugin = shelf.store.file(f"aws-ofi-nccl {image.plugin}\n")
    if image.from_2023:
        tree[f"{image.plugin_lib}/libnccl-net.so"] = plugin
    else:
        tree[f"{image.plugin_lib}/libnccl-net-ofi.so"] = plugin
        tree[f"{image.plugin_lib}/libnccl-net.so"] = Link("libnccl-net-ofi.so")
    for name, version in image.open_mpi:
        prefix = f"opt/amazon/{name}"
        tree[f"{prefix}/bin/mpirun"] = shelf.libexec / "mpirun"
        tree[f"{prefix}/bin/mpiexec"] = Link("mpirun")
        revision = f"40.{40 if version.startswith('5') else 30}.{version[-1]}"
        tree |= _library(shelf, f"{prefix}/{lib}", "libmpi", revision, f"Open MPI v{version}")
    return tree


def _cuda_software(image: Image, shelf: Shelf) -> dict[str, Entry]:
    tree: dict[str, Entry] = {"usr/local/cuda": Link(f"cuda-{image.default_cuda}")}
    for cuda, nccl in image.toolkits:
        prefix = f"usr/local/cuda-{cuda}"
        tree |= _library(shelf, f"{prefix}/lib", "libnccl", nccl, f"NCCL version {nccl}+cuda{cuda}")
        tree |= _library(shelf, f"{prefix}/lib64", "libcudart", f"{cuda}.79", f"CUDA {cuda}")
        tree[f"{prefix}/lib64/libcublas.so.{release(cuda)[0]}"] = shelf.store.file("cuBLAS\n")
        for program in image.programs:
            tree[f"{prefix}/efa/test-cuda-{cuda}/{program}_perf"] = shelf.libexec / "call"
    return tree


def torch_software(torch: Torch, shelf: Shelf) -> dict[str, Entry]:
    """A Python environment whose `torch` is the stand-in in libexec."""
    packages = f"{torch.prefix}/lib/python{torch.python}/site-packages"
    nccl = shelf.store.file(f"NCCL version {torch.nccl}+cuda{torch.cuda}\n")
    tree: dict[str, Entry] = {
        f"{torch.prefix}/bin/python": shelf.libexec / "python",
        f"{torch.prefix}/bin/python3": Link("python"),
        f"{packages}/torch/__init__.py": shelf.libexec / "torch.py.txt",
        f"{packages}/torch/version.py": shelf.store.file(
            f"__version__ = {torch.version!r}\ncuda = {torch.cuda!r}\n"
            f"nccl = {release(torch.nccl)!r}\n"
        ),
    }
    if torch.plugin:
        # AWS's conda build links NCCL statically, and brings its own plugin.
        tree[f"{packages}/torch/lib/libtorch_cuda.so"] = nccl
        tree[f"{torch.prefix}/lib/libnccl-net.so"] = shelf.store.file(
            f"aws-ofi-nccl {torch.plugin}\n"
        )
    else:
        tree[f"{packages}/nvidia/nccl/lib/libnccl.so.2"] = nccl
    return tree


def conda_record(name: str, version: str, build: str, url: str) -> str:
    """A package's entry in `conda list --json`. Its channel is the URL's path, so may be empty."""
    return json.dumps(
        {
            "base_url": url,
            "build_number": 0,
            "build_string": build,
            "channel": urlsplit(url).path.strip("/"),
            "dist_name": f"{name}-{version}-{build}",
            "name": name,
            "platform": "linux-64",
            "version": version,
        }
    )


def _installed_packages(image: Image) -> str:
    versions = {
        "efa-config": "1.18",
        "efa-profile": "1.7",
        "efa": image.efa_driver,
        "libfabric1-aws" if image.system.id == "ubuntu" else "libfabric-aws": image.libfabric,
        **{f"openmpi{version[0]}0-aws": version for _, version in image.open_mpi},
        "rdma-core": "46.0" if image.from_2023 else "61.0",
    }
    if not image.from_2023:
        versions["libnccl-ofi"] = image.plugin
    form = f"{{}}-{{}}-1.amzn{image.system.version}.x86_64"
    form = "{}_{}-1_amd64" if image.system.id == "ubuntu" else form
    return (
        f"# EFA installer version: {image.installer}\n"
        "# Debug packages installed: no\n"
        "# Packages installed:\n" + " ".join(form.format(*each) for each in versions.items()) + "\n"
    )


def _os_release(image: Image) -> str:
    system = image.system
    name = "Ubuntu" if system.id == "ubuntu" else "Amazon Linux"
    return (
        f'NAME="{name}"\nID="{system.id}"\nVERSION_ID="{system.version}"\n'
        f'PRETTY_NAME="{system.pretty_name}"\n'
    )


def _login_paths(image: Image) -> str:
    """The paths that a DLAMI gives login shells, and no others."""
    lib = image.system.lib
    programs = ("opt/amazon/openmpi/bin", "opt/amazon/efa/bin", "opt/conda/bin")
    libraries = (
        f"opt/amazon/efa/{lib}",
        f"opt/amazon/openmpi/{lib}",
        image.plugin_lib,
        "usr/local/cuda/lib",
        "usr/local/cuda/lib64",
    )
    path, library_path = (
        ":".join(f"$EFALAUNCH_NODE_ROOT/{folder}" for folder in folders)
        for folders in (programs, libraries)
    )
    return f'export PATH="{path}:$PATH"\nexport LD_LIBRARY_PATH="{library_path}"\n'
