"""The test of the training environment, since PyTorch can bring its own NCCL and plugin."""

import json
import shlex
from collections.abc import Iterable
from importlib.resources import files
from posixpath import dirname
from typing import Any

from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.jobs.job import Launch, Member
from efalaunch.model.findings import Finding
from efalaunch.model.remote import NODE_ROOT
from efalaunch.model.toolchain import Toolchain
from efalaunch.nccl.launches import logging_environment

NAME = "pytorch"
#: Importing torch from a cold root volume can take minutes.
TIMEOUT = 600.0
SECONDS = 45.0

_RESULT_PREFIX = "efalaunch-torch "


def training_files(python: str) -> dict[str, str]:
    """What a node needs in its work folder.

    The interpreter gets the libraries that a login shell and its own activation would give it, not
    those that we found for nccl-tests, so that the test sees what training will see.
    """
    missing = _RESULT_PREFIX + json.dumps({"error": f"the node has no interpreter {python}."})
    wrapper = f"""\
here=${{0%/*}}
python={shlex.quote(python)}
case $python in "~/"*) python=$HOME/${{python#"~/"}};; esac
[ -x {NODE_ROOT}"$python" ] && python={NODE_ROOT}$python
ours=$(export -p | grep -E ' NCCL_(DEBUG|DEBUG_SUBSYS|DEBUG_FILE|SOCKET_IFNAME)=')
arguments=("$@")
set --
activate() {{ for file; do [ -r "$file" ] && . "$file"; done > /dev/null 2>&1; }}
activate {NODE_ROOT}/etc/profile.d/*.sh
prefix=${{python%/bin/*}}
if [ -d "$prefix/conda-meta" ]; then
  export CONDA_PREFIX=$prefix
  activate "$prefix"/etc/conda/activate.d/*.sh
elif [ -e "$prefix/pyvenv.cfg" ]; then
  activate "$prefix/bin/activate"
fi
eval "$ours"
. "$here/environment"
result=${{NCCL_DEBUG_FILE%.%h.%p}}.result
command -v "$python" > /dev/null || echo {shlex.quote(missing)} >> "$result"
exec "$python" "$here/torch_check.py" "${{arguments[@]}}" "$result"
"""
    script = files(__package__).joinpath("torch_check.py.txt").read_text()
    return {"torch_check.sh": wrapper, "torch_check.py": script}


def training_launch(member: Member, lead: Toolchain, port: int, backend: str = "nccl") -> Launch:
    """One rank, which meets the others at the first node."""
    argv = ("bash", f"{member.workdir}/torch_check.sh", backend, str(lead.address), str(port))
    return Launch(argv, logging_environment(member.tools))


def read_result(lines: Iterable[str]) -> dict[str, Any]:
    """What a node's rank reported, out of that node's log. Empty if it reported nothing."""
    for line in lines:
        if line.startswith(_RESULT_PREFIX):
            try:
                result = json.loads(line.removeprefix(_RESULT_PREFIX))
            except (ValueError, RecursionError):
                continue
            if isinstance(result, dict):
                return result
    return {}


def judge_result(
    node: str,
    result: dict[str, Any],
    log: HostEvidence,
    tools: Toolchain,
    system: dict[str, str],
    nodes: int,
) -> list[Finding]:
    """Whether the sum was right, and which libraries made it. `system` is the node's versions."""
    if "error" in result:
        summary = f"PyTorch failed: {str(result['error'])[:200]}"
        remedy = "Check the environment that --python names, or skip this with --python none."
        return [
            Finding(
                id="pytorch-failed",
                severity="error",
                summary=summary,
                remedy=remedy,
                nodes=(node,),
                action="fix",
            )
        ]
    if result.get("correct") is False:
        summary = "PyTorch's all-reduce computed wrong values."
        return [
            Finding(
                id="wrong-results",
                severity="error",
                summary=summary,
                remedy="Do not train here.",
                nodes=(node,),
            )
        ]
    if result.get("correct") is not True or result.get("world") != nodes:
        summary = "The node did not report the result of PyTorch's all-reduce."
        return [
            Finding(
                id="pytorch-unproven",
                severity="warning",
                summary=summary,
                remedy="Run verify again.",
                nodes=(node,),
                unproven=True,
            )
        ]

    parts = (
        ("NCCL", "libnccl", log.nccl_version, tools.libnccl, system.get("nccl")),
        ("plugin", "plugin", log.plugin_version, tools.plugin, system.get("plugin")),
        ("libfabric", "libfabric", log.libfabric_version, tools.libfabric, system.get("libfabric")),
    )
    evidence, differing = [], []
    for label, key, version, system_path, system_version in parts:
        path = _loaded(result, key)
        absent = "linked statically" if key == "libnccl" else "not loaded"
        shown = (path or absent) if isinstance(result.get("libraries"), dict) else "path unknown"
        evidence.append(
            f"{label}: PyTorch has {version or 'an unknown version'} ({shown}); the system has "
            f"{system_version or 'an unknown version'} ({system_path or 'none'})".replace(
                tools.root or "\0", ""
            )
        )
        if _differs(version, system_version) or not (
            path and system_path and _same_folder(path, system_path)
        ):
            differing.append(label)
    torch = f"PyTorch {str(result.get('torch'))[:40]}"
    if not differing:
        summary = f"{torch} loads the system's NCCL, plugin and libfabric."
        return [
            Finding(
                id="pytorch-stack",
                severity="info",
                summary=summary,
                remedy="",
                nodes=(node,),
                evidence=tuple(evidence),
            )
        ]
    summary = f"{torch} does not load the system's {', '.join(differing)}."
    remedy = "The bandwidth here was measured with the system's libraries, so training may differ."
    return [
        Finding(
            id="pytorch-own-stack",
            severity="warning",
            summary=summary,
            remedy=remedy,
            nodes=(node,),
            evidence=tuple(evidence),
        )
    ]


def _loaded(result: dict[str, Any], key: str) -> str | None:
    libraries = result.get("libraries")
    paths = libraries.get(key) if isinstance(libraries, dict) else None
    return str(paths[0])[:300] if isinstance(paths, list) and paths else None


def _differs(one: str | None, other: str | None) -> bool:
    """libfabric logs only the first two parts of its version."""
    return bool(one and other and not (other.startswith(one) or one.startswith(other)))


def _same_folder(one: str, other: str) -> bool:
    return dirname(one) == dirname(other)
