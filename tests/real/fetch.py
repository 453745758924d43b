"""Real programs for the tests, fetched once into a cache. Nothing is installed on the machine.

The cache is .cache/real, or the folder that EFALAUNCH_TEST_CACHE names. Call these functions from
a fixture, outside any network namespace. Packages come from wherever apt, micromamba and pip are
already set to look.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Read on import, before conftest.py clears the environment.
CACHE = Path(os.environ.get("EFALAUNCH_TEST_CACHE") or Path(__file__).parents[2] / ".cache/real")
_OWN_TORCH = os.environ.get("EFALAUNCH_TEST_PYTHON")
TORCH = "torch==2.13.0"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unavailable(reason):
    """Skip the test. In CI, where everything must run, fail it."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def installed(program):
    """The path of a program that .ci/run installs."""
    return shutil.which(program) or unavailable(f"not installed: {program}")


def cached(name, key, build):
    """The folder that `build(folder)` filled. It is built again only when `key` changes.

    Test processes that ask at the same time wait for one build.
    """
    folder = CACHE.resolve() / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:10]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    done = Path(f"{folder}.done")
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.is_dir()):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


def run(*argv, **options):
    """Run one step of a build, and return what it printed."""
    if not shutil.which(argv[0]):
        unavailable(f"not installed: {argv[0]}")
    argv = [str(word) for word in argv]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, f"{' '.join(argv)}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def debian_mirror():
    """The address from which this machine gets Debian."""
    listing = run("apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)")
    mirrors = dict(line.split() for line in listing.splitlines() if len(line.split()) == 2)
    release = platform.freedesktop_os_release()
    if release["ID"] != "debian" or release.get("VERSION_CODENAME") not in mirrors:
        unavailable("this machine's apt has no Debian mirror")
    return mirrors[release["VERSION_CODENAME"]]


def debian(*packages, suite="bookworm", depends=False):
    """A folder with these packages unpacked in it, from main, contrib or non-free.

    With `depends`, it also has what they need and this machine lacks.
    """

    def build(folder):
        apt, debs = _apt(suite), folder / ".debs"
        (debs / "partial").mkdir(parents=True)
        if depends:
            fetch = ("install", "-y", "--download-only", "--reinstall", "--no-install-recommends")
            run(*apt, f"-oDir::Cache::archives={debs}", *fetch, *packages)
        else:
            run(*apt, "download", *packages, cwd=debs)
        for deb in sorted(debs.glob("*.deb")):
            run("dpkg-deb", "--extract", deb, folder)
        shutil.rmtree(debs)

    return cached(f"{suite}-{packages[0]}", (packages, depends), build)


def _apt(suite):
    """The start of an apt-get command that has a source list and an index of its own."""
    source = f"deb [signed-by={KEYRING}] {debian_mirror()} {suite} main contrib non-free\n"

    def command(folder):
        settings = {
            "Dir::Etc::sourcelist": folder / "sources.list",
            "Dir::Etc::sourceparts": folder / "none",
            "Dir::State::lists": folder / "lists",
            "Dir::Cache": folder,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Debug::NoLocking": "true",
        }
        return ["apt-get", "-qq", "-c", folder / "apt.conf"] + [
            f"-o{name}={value}" for name, value in settings.items()
        ]

    def build(folder):
        for name in ("lists/partial", "none"):
            (folder / name).mkdir(parents=True)
        (folder / "sources.list").write_text(source)
        # The machine's hooks would refresh the machine's own caches.
        (folder / "apt.conf").write_text("#clear APT::Update;\n")
        run(*command(folder), "update", "--error-on=any")

    return command(cached(f"apt-{suite}", source, build))


def conda(*specs):
    """The prefix of an environment with these packages from conda-forge."""

    def build(folder):
        folder.rmdir()
        options = ("--root-prefix", folder.parent / "mamba", "--override-channels")
        run("micromamba", "create", "-qy", *options, "-c", "conda-forge", "-p", folder, *specs)

    return cached("conda", specs, build)


def torch_python():
    """An interpreter that has PyTorch: the one that EFALAUNCH_TEST_PYTHON names, or a new one."""

    def build(folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        python = folder / "bin/python"
        run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", TORCH)
        # This compiles the few modules that get used, which a test's own user could not cache.
        warm = "import torch.distributed, torch._inductor.codecache"
        run(python, "-c", warm, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})

    return _OWN_TORCH or str(cached("torch", TORCH, build) / "bin/python")
