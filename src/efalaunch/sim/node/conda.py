"""conda's `create`, `install`, `list` and `search`, over a few PyTorch builds and no network.

It answers as conda 23.3 does, a release of the time of the one image that has conda.
"""

import argparse
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from efalaunch.sim.contract import Cloud
from efalaunch.sim.node.calls import Call, ExitError
from efalaunch.sim.node.disk import conda_record, torch_software
from efalaunch.sim.node.images import Torch, release
from efalaunch.sim.node.shelf import Shelf
from efalaunch.sim.node.tree import write_tree

_AWS = "aws-ml-conda"
#: Where channels that are given by name are, as conda's `channel_alias`.
_ANACONDA = "https://conda.example"
_COLLECTING = "Collecting package metadata (current_repodata.json): ...working..."
_NO_ROUTE = """
CondaHTTPError: HTTP 000 CONNECTION FAILED for url <{url}/linux-64/current_repodata.json>
Elapsed: -

An HTTP error occurred when trying to retrieve this URL.
HTTP errors are often intermittent, and a simple retry will get you on your way.
'{bare}/linux-64'
"""
_DENIED = """
UnavailableInvalidChannel: HTTP 403 FORBIDDEN for channel  <{url}>

The channel is not accessible or is invalid.

You will need to adjust your conda configuration to proceed.
Use `conda config --show channels` to view your configuration's current state,
and use `conda config --show-sources` to view config file locations.
"""
_NOT_FOUND = """
PackagesNotFoundError: The following packages are not available from current channels:

  - {spec}

Current channels:

{channels}
To search for alternate channels that may provide the conda package you're
looking for, navigate to

    https://search.example

and use the search bar at the top of the page.
"""
_EXCLUDED = """
UnsatisfiableError:\x20
Note that strict channel priority may have removed packages required for satisfiability.
"""


@dataclass(frozen=True)
class Build:
    """One build of the pytorch package. Only AWS's bring a plugin."""

    channel: str
    version: str
    cuda: str
    nccl: str
    plugin: str | None = None

    @property
    def build_string(self) -> str:
        """AWS's start with `aws`."""
        return f"{'aws_' * (self.channel == _AWS)}py3.10_cuda{self.cuda}_0"


_BUILDS = (
    Build(_AWS, "1.12.1", "11.6", "2.12.12", "1.4.0aws"),
    Build(_AWS, "1.13.1", "11.7", "2.14.3", "1.4.0aws"),
    Build(_AWS, "2.0.1", "12.1", "2.18.3", "1.7.1-aws"),
    Build("pytorch", "1.12.1", "11.6", "2.10.3"),
    Build("pytorch", "1.13.1", "11.7", "2.14.3"),
    Build("pytorch", "2.0.1", "11.8", "2.14.3"),
    Build("pytorch", "2.5.1", "12.1", "2.21.5"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExitError(2, f"conda: error: {message}")


def _arguments(call: Call) -> argparse.Namespace:
    parser = _Parser(add_help=False)
    parser.add_argument("verb", choices=("create", "install", "list", "search"))
    parser.add_argument("specs", nargs="*")
    parser.add_argument("-p", "--prefix")
    parser.add_argument("-n", "--name", default="pytorch")
    parser.add_argument("-c", "--channel", action="append", default=[])
    for flags in ("-y --yes", "-q --quiet", "--json", "--strict-channel-priority"):
        parser.add_argument(*flags.split(), action="store_true")
    parser.add_argument("--override-channels", action="store_true")
    return parser.parse_intermixed_args(call.argv[1:])


def conda(call: Call, cloud: Cloud, shelf: Shelf) -> int:
    """Packages other than pytorch are taken to exist, and to hold nothing."""
    arguments, root = _arguments(call), call.node.root
    prefix = (call.cwd / (arguments.prefix or root / "opt/conda/envs" / arguments.name)).resolve()
    if not prefix.is_relative_to(root):
        raise ExitError(1, f"\nNotWritableError: cannot write to {prefix}\n")
    if arguments.verb == "list":
        return _list(call, prefix, as_json=arguments.json)
    urls = {(_AWS if _AWS in name else name): _url(name) for name in arguments.channel}
    if not cloud.has_internet(call.node.machine.instance_id):
        url = next(iter(urls.values()), f"{_ANACONDA}/main")
        call.out(f"{_COLLECTING} failed\n")
        raise ExitError(1, _NO_ROUTE.format(url=url, bare=url.replace(":", "", 1)))
    if call.node.has("conda-denied") and _AWS in urls:
        call.out(f"{_COLLECTING} failed\n")
        raise ExitError(1, _DENIED.format(url=urls[_AWS]))
    offered = [build for channel in urls for build in _BUILDS if build.channel == channel]
    if arguments.verb == "search":
        call.out(f"{'# Name':20} {'Version':>10} {'Build':>24}  Channel\n")
        for each in offered:
            call.out(f"{'pytorch':20} {each.version:>10} {each.build_string:>24}  {each.channel}\n")
        return 0
    specs = {re.split(r"[=<>! ]", spec)[0]: spec for spec in arguments.specs}
    call.out(f"{_COLLECTING} done\n")
    records = {name: conda_record(name, "1.0", "0", _url("conda-forge")) for name in specs}
    if "pytorch" in specs:
        strict = arguments.strict_channel_priority
        build = _solve(specs["pytorch"], offered, urls.values(), strict=strict)
        _install(call, prefix, build, shelf)
        records["pytorch"] = conda_record(
            "pytorch", build.version, build.build_string, urls[build.channel]
        )
    write_tree(prefix / "conda-meta", {f"{name}.json": text for name, text in records.items()})
    steps = ("Preparing transaction", "Verifying transaction", "Executing transaction")
    call.out("".join(f"{step}: ...working... done\n" for step in ("Solving environment", *steps)))
    return 0


def _url(channel: str) -> str:
    return channel if "://" in channel else f"{_ANACONDA}/{channel}"


def _solve(spec: str, offered: list[Build], urls: Iterable[str], *, strict: bool) -> Build:
    """Strict priority hides later channels' builds. Without it, the newest from anywhere wins."""
    wanted = re.fullmatch(r"pytorch *([=<>]*) *([\d.*]*)(?:[= ](\S+))?", spec)
    if not wanted:
        raise ExitError(1, f"\nCondaValueError: invalid package specification: {spec}\n")
    operator, version, build_string = wanted[1], wanted[2].rstrip(".*"), wanted[3] or "*"

    def fits(build: Build) -> bool:
        has, asked = release(build.version), release(version)
        order = "=" if has[: len(asked)] == asked else "<" if has < asked else ">"
        return order in (operator or "=") and fnmatchcase(build.build_string, build_string)

    if not (fitting := list(filter(fits, offered))):
        folders = (f"  - {url}/{folder}\n" for url in urls for folder in ("linux-64", "noarch"))
        raise ExitError(1, _NOT_FOUND.format(spec=spec, channels="".join(folders)))
    if strict and not (fitting := [b for b in fitting if b.channel == offered[0].channel]):
        raise ExitError(1, _EXCLUDED)
    return max(fitting, key=lambda build: (release(build.version), build.channel != _AWS))


def _install(call: Call, prefix: Path, build: Build, shelf: Shelf) -> None:
    root = call.node.root
    place = str(prefix.relative_to(root))
    tree = torch_software(
        Torch(place, "3.10", build.version, build.cuda, build.nccl, build.plugin), shelf
    )
    for name in (*tree, f"{place}/lib/libnccl-net.so"):
        (root / name).unlink(missing_ok=True)
    write_tree(root, tree)


def _list(call: Call, prefix: Path, *, as_json: bool) -> int:
    if not (prefix / "conda-meta").is_dir():
        raise ExitError(1, f"\nEnvironmentLocationNotFound: Not a conda environment: {prefix}\n")
    records = [json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json"))]
    if as_json:
        call.out(json.dumps(records, indent=2) + "\n")
        return 0
    call.out(f"# packages in environment at {prefix}:\n#\n")
    call.out(f"# {'Name':23} {'Version':15} {'Build':>15}  Channel\n")
    for each in records:
        channel = each["base_url"].removeprefix(f"{_ANACONDA}/")
        call.out(
            f"{each['name']:25} {each['version']:15} {each['build_string']:>15}    {channel}\n"
        )
    return 0
