"""A container image with CPU PyTorch, built here from this machine's files and no registry."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

from tests.real import fetch

TAG = "localhost/train:cpu"

# There is no GPU, so the image's `python3` turns a benchmark into a small one over gloo. It leaves
# no NCCL log, and so can prove nothing. With HANG set, ranks but the first never join.
_SITE = """\
import os, sys, time
if sys.argv[0].endswith("torch_perf.py"):
    sys.argv[1] = "gloo"
    sys.argv += ["-b", "256K", "-e", "1M", "-n", "2"]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo").lstrip("=")
    if os.environ.get("HANG") and os.environ["RANK"] != "0":
        time.sleep(3600)
"""
_ASK = """\
import json, sys, sysconfig
paths = sysconfig.get_paths()
print(json.dumps([sys.base_prefix, paths["stdlib"], paths["purelib"], sys._base_executable]))
"""
_UNUSED = re.compile(
    r"/(?:torch/(?:include|test|share)|python3\.\d+/(?:test|idlelib|site-packages|config-[^/]*))$"
    r"|/torch/bin/(?!torch_shm_manager)|\.opt-\d\.pyc$"
)


def torch_image():
    """A tar file as `docker save` writes it, which anyone may read. Its tag is TAG.

    It has python3 with PyTorch, and BusyBox for sh and the usual tools. Its user is root.
    """
    python = fetch.torch_python()
    busybox = fetch.debian("busybox-static") / "bin/busybox"

    def build(folder):
        layer = folder / "layer.tar"
        with tarfile.open(layer, "w") as tar:
            _fill(tar, python, busybox)
        _pack(folder / "image.tar", layer)
        layer.unlink()

    return fetch.cached("image", (python, Path(__file__).read_text()), build) / "image.tar"


def _fill(tar, python, busybox):
    prefix, stdlib, packages, program = json.loads(fetch.run(python, "-c", _ASK))
    home = f"usr/local/lib/{Path(stdlib).name}"
    for place in ("bin", "dev", "etc", "home", "lib", "proc", "root", "sys", "usr/local/bin"):
        _add(tar, place, kind=tarfile.DIRTYPE)
    for place in ("tmp", "var/tmp"):
        _add(tar, place, kind=tarfile.DIRTYPE, mode=0o1777)
    _copy(tar, stdlib, home)
    _copy(tar, packages, f"{home}/site-packages")
    _add(tar, f"{home}/sitecustomize.py", _SITE.encode())
    _copy(tar, Path(program).resolve(), "usr/local/bin/python3")
    _copy(tar, busybox, "bin/busybox")
    for name in set(fetch.run(busybox, "--list").split()) - {"busybox"}:
        _add(tar, f"bin/{name}", kind=tarfile.SYMTYPE, link="busybox")
    _add(tar, "etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
    _add(tar, "etc/group", b"root:x:0:\n")
    binaries = [program, *Path(stdlib).glob("lib-dynload/*.so")]
    binaries += Path(packages).glob("torch/lib/*.so")
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", listing)):
        if not library.startswith(packages):
            place = f"lib/{Path(library).name}" if library.startswith(prefix) else library[1:]
            _copy(tar, Path(library).resolve(), place)


def _copy(tar, source, name):
    def keep(entry):
        entry.uid = entry.gid = 0
        entry.mode |= 0o555 if entry.mode & 0o100 else 0o444
        return entry if entry.name == name or not _UNUSED.search(entry.name) else None

    tar.add(source, name, filter=keep)


def _add(tar, name, data=b"", *, kind=tarfile.REGTYPE, mode=0o755, link=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.linkname, entry.size = kind, mode, link, len(data)
    tar.addfile(entry, io.BytesIO(data))


def _pack(path, layer):
    with layer.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    config = {
        "architecture": fetch.run("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": ["sleep", "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [TAG], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as tar:
        _add(tar, "config.json", json.dumps(config).encode())
        _add(tar, "manifest.json", json.dumps(manifest).encode())
        tar.add(layer, "layer.tar")
    path.chmod(0o644)
