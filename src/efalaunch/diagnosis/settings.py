"""Judges environment variables: harmful or obsolete on EFA, or misspelt."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from pathlib import Path
from typing import Literal

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.job import Job
from efalaunch.diagnosis.observations import Setting
from efalaunch.diagnosis.signatures import causes
from efalaunch.model.findings import Finding, Severity
from efalaunch.util.text import natural_key, plural

_ON = "1|true|yes|on"
_OFF = "0|false|no|off"
_MAX_SPELLING_CHECKS = 200
_GPUS_A_NODE = 8
_DEVICES = re.compile(r"(?:\d+|GPU-[\w-]+)(?:, ?(?:\d+|GPU-[\w-]+))*")


@dataclass(frozen=True)
class Rule:
    """A verdict on a variable. The sources are aws-ofi-nccl's doc/efa-env-var.md and code."""

    #: Regular expressions for the whole name and, in any case, the whole value.
    name: str
    value: str
    #: "blocks" rules out EFA altogether.
    verdict: Literal["blocks", "harmful", "obsolete"]
    reason: str
    example: str
    #: Values that the plugin sets itself, and that NCCL then reports like the user's.
    plugin_sets: str | None = None
    #: The last plugin release that needs the setting.
    needed_until: tuple[int, int] | None = None
    #: It matters on any network.
    anywhere: bool = False
    #: What to do, where unsetting it is not the answer.
    remedy: str = ""


# fmt: off
RULES = (
    Rule("NCCL_NET", "socket|ib", "blocks", "makes NCCL pass over EFA", "NCCL_NET=Socket"),
    Rule("NCCL_NET_PLUGIN", "none", "blocks", "stops NCCL from loading the EFA plugin",
         "NCCL_NET_PLUGIN=none"),
    Rule("FI_PROVIDER", r"\^.*efa.*|(?!\^|.*efa|.*\$).+", "blocks",
         "rules out libfabric's efa provider", "FI_PROVIDER=tcp"),
    Rule("FI_PROVIDER", "efa", "obsolete", "is the default after aws-ofi-nccl 1.5",
         "FI_PROVIDER=efa", needed_until=(1, 5)),
    Rule("FI_EFA_USE_DEVICE_RDMA", _OFF, "harmful", "turns off GPUDirect RDMA",
         "FI_EFA_USE_DEVICE_RDMA=0"),
    Rule("FI_EFA_USE_DEVICE_RDMA", _ON, "obsolete",
         "is not needed from aws-ofi-nccl 1.7, and aborts the job on types without RDMA read",
         "FI_EFA_USE_DEVICE_RDMA=1", needed_until=(1, 6)),
    Rule("FI_HMEM_DISABLE_P2P", _ON, "harmful", "turns off GPUDirect RDMA",
         "FI_HMEM_DISABLE_P2P=1"),
    Rule("NCCL_NET_GDR_LEVEL", "0|loc", "harmful", "turns off GPUDirect RDMA",
         "NCCL_NET_GDR_LEVEL=LOC"),
    Rule(r"RDMAV_\w+|IBV_FORK_SAFE", ".*", "harmful",
         "changes how rdma-core handles memory, and can break EFA on newer kernels",
         "RDMAV_FORK_SAFE=1"),
    Rule("FI_EFA_FORK_SAFE", _ON, "obsolete", "is set by the plugin", "FI_EFA_FORK_SAFE=1"),
    Rule("FI_EFA_ENABLE_SHM_TRANSFER", ".*", "obsolete", "is decided by the plugin",
         "FI_EFA_ENABLE_SHM_TRANSFER=1"),
    Rule("FI_EFA_SET_CUDA_SYNC_MEMOPS", ".*", "obsolete",
         "is needed only with NCCL 2.19+ on an EFA installer before 1.29.1",
         "FI_EFA_SET_CUDA_SYNC_MEMOPS=0"),
    Rule("NCCL_PROTO", "simple", "obsolete",
         "is not needed after aws-ofi-nccl 1.5, and slows small messages where LL128 is safe",
         "NCCL_PROTO=simple", needed_until=(1, 5)),
    Rule("NCCL_PROTO", r"(?!\^).*ll.*", "harmful",
         "overrules the plugin, and can corrupt data on types that do not keep writes in order",
         "NCCL_PROTO=LL128"),
    Rule("NCCL_ALGO", ".+", "harmful",
         "overrules the tuner's choice for each size, which suits benchmarks only",
         "NCCL_ALGO=Ring"),
    Rule("NCCL_BUFFSIZE", "(?!8388608$).+", "harmful", "overrules the size chosen for EFA",
         "NCCL_BUFFSIZE=1048576"),
    Rule("NCCL_(P2P_NET_|NVLS_|NVLSTREE_MAX_)CHUNKSIZE", "(?!524288$).+", "harmful",
         "overrules the size chosen for EFA", "NCCL_P2P_NET_CHUNKSIZE=65536", plugin_sets=".*"),
    Rule("NCCL_M(IN|AX)_N(CHANNELS|RINGS)", ".+", "harmful",
         "overrules the channel count, which can starve EFA of data", "NCCL_MIN_NCHANNELS=32"),
    Rule("NCCL_TOPO_FILE", r".*p5[\w.]*[.-]48xl-topo\.xml", "harmful",
         "is a static topology that fails with a subset of the GPUs, and that plugins after 1.11 "
         "no longer need", "NCCL_TOPO_FILE=/opt/ofi/xml/p5.48xl-topo.xml", plugin_sets=".*"),
    Rule("NCCL_TOPO_FILE", ".+", "harmful", "replaces the topology that the plugin supplies",
         "NCCL_TOPO_FILE=/opt/microsoft/ndv4-topo.xml",
         plugin_sets=r".*(-24xl-topo|xl-topo|aws-ofi-nccl|/proc/self/fd/).*"),
    Rule("NCCL_TUNER_PLUGIN", ".+", "obsolete", "is not needed with a current plugin",
         "NCCL_TUNER_PLUGIN=libnccl-ofi-tuner.so", plugin_sets=".*"),
    Rule("NCCL_SOCKET_NTHREADS|NCCL_NSOCKS_PERTHREAD", ".+", "obsolete",
         "tunes sockets and does nothing for EFA", "NCCL_SOCKET_NTHREADS=4"),
    Rule(r"NCCL_IB_\w+", ".+", "obsolete", "is for InfiniBand and does nothing for EFA",
         "NCCL_IB_DISABLE=1"),
    Rule("NCCL_(TREE|LL)_THRESHOLD", ".+", "obsolete", "was removed in NCCL 2.5",
         "NCCL_TREE_THRESHOLD=0", anywhere=True),
    Rule("NCCL_P2P_DISABLE", "1", "harmful",
         "turns off NVLink and PCIe peer-to-peer; keep it only to work round a hang",
         "NCCL_P2P_DISABLE=1", anywhere=True),
    Rule("NCCL_SHM_DISABLE", "1", "harmful",
         "sends traffic within a node over the network wherever peer-to-peer is unavailable",
         "NCCL_SHM_DISABLE=1", anywhere=True),
    Rule("NCCL_SOCKET_IFNAME", r"=?(lo|docker\d*)", "harmful",
         "names an interface that other nodes cannot reach", "NCCL_SOCKET_IFNAME=lo",
         anywhere=True),
    Rule("NCCL_SOCKET_IFNAME", r"\^(?!.*\blo\b).*", "harmful",
         "does not exclude lo, so NCCL may offer other nodes its loopback address",
         "NCCL_SOCKET_IFNAME=^docker0", anywhere=True, remedy="Set it to ^docker,lo,veth."),
    Rule("NCCL_SOCKET_IFNAME", "=?eth0", "harmful",
         "names an interface that many EC2 images lack; ^docker,lo,veth works on all",
         "NCCL_SOCKET_IFNAME=eth0", remedy="Set it to ^docker,lo,veth."),
    Rule("GLOO_SOCKET_IFNAME", r"[\^=].*", "harmful",
         "is in NCCL's syntax, and Gloo takes only whole names", "GLOO_SOCKET_IFNAME=^lo",
         anywhere=True, remedy="Name the interface that the nodes share."),
    Rule("NCCL_ASYNC_ERROR_HANDLING|NCCL_BLOCKING_WAIT", ".+", "obsolete",
         "takes the prefix TORCH_ from PyTorch 2.2", "NCCL_ASYNC_ERROR_HANDLING=1", anywhere=True,
         remedy="Put TORCH_ before its name."),
    Rule("TORCH_DISTRIBUTED_DEBUG", "detail", "harmful",
         "slows every collective, and breaks DistributedDataParallel in some builds",
         "TORCH_DISTRIBUTED_DEBUG=DETAIL", anywhere=True),
)
# fmt: on


def judge_settings(settings: Iterable[Setting], job: Job) -> list[Finding]:
    """One finding for each value that deserves one."""
    merged: dict[tuple[str, str], list[Setting]] = {}
    for setting in settings:
        merged.setdefault((setting.name, setting.value), []).append(setting)
    groups = list(merged.values())
    return [*_topology_subset(groups, job), *_by_rule(groups, job), *_misspelt(groups)]


def _topology_subset(groups: list[list[Setting]], job: Job) -> Iterator[Finding]:
    """A topology file that was written for a whole node, in a job that sees only some GPUs."""
    given = {group[0].name: group for group in groups if group[0].seen_in != "prose"}
    file = given.get("NCCL_TOPO_FILE")
    if not file or not file[0].value or "/proc/self/fd" in file[0].value or job.said("completed"):
        return
    gpus = job.hardware.gpus if job.hardware else _GPUS_A_NODE
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        listed = given[name][0].value if name in given else ""
        if _DEVICES.fullmatch(listed) and (visible := listed.count(",") + 1) < gpus:
            summary = (
                f"NCCL_TOPO_FILE names a static topology, and {name} leaves "
                f"{plural(visible, 'GPU')} of it. NCCL can fail to start with a subset."
            )
            remedy = "Unset NCCL_TOPO_FILE, or give the job all the GPUs of the node."
            yield _finding("setting-harmful", "warning", summary, remedy, [*file, *given[name]])
            return


def _by_rule(groups: Iterable[list[Setting]], job: Job) -> Iterator[Finding]:
    for group in groups:
        given = [setting for setting in group if setting.seen_in != "prose"]
        rule = next((r for r in RULES if given and _fits(r, given[0])), None)
        if rule and not _excused(rule, given, job):
            id = "setting-obsolete" if rule.verdict == "obsolete" else "setting-harmful"
            summary = f"{given[0].name}={safe(given[0].value)[:100]} {rule.reason}."
            remedy = rule.remedy or causes()[id].remedy
            yield _finding(id, _severity(rule, given, job), summary, remedy, given)


def _fits(rule: Rule, setting: Setting) -> bool:
    return bool(re.fullmatch(rule.name, setting.name) and _is(rule.value, setting))


def _is(pattern: str, setting: Setting) -> bool:
    return re.fullmatch(pattern, setting.value, re.IGNORECASE) is not None


def _excused(rule: Rule, given: list[Setting], job: Job) -> bool:
    """Whether the log shows that the setting is needed, is the plugin's, or does not apply."""
    setting = given[0]
    in_file = any(one.seen_in == "file" for one in given)
    if not (rule.anywhere or in_file or job.hardware) and job.on_another_fabric:
        return True
    versions = [tuple(map(int, version.split(".")[:2])) for version in job.said("plugin")]
    if rule.needed_until and versions and min(versions) <= rule.needed_until:
        return True
    if setting.name == "NCCL_SOCKET_IFNAME":
        # Where a log shows the interface that was chosen, that is judged instead.
        return bool(job.said("interface")) or not in_file
    if all(one.seen_in == "nccl" for one in given):
        if setting.name == "NCCL_PROTO" and rule.verdict == "obsolete":
            return bool(job.said("plugin set protocol")) or not versions
        return bool(rule.plugin_sets and _is(rule.plugin_sets, setting))
    return False


def _severity(rule: Rule, given: list[Setting], job: Job) -> Severity:
    if rule.verdict != "blocks":
        return "warning" if rule.verdict == "harmful" else "info"
    if job.transport == "unknown":
        return "error" if any(one.seen_in == "file" for one in given) else "warning"
    return "error" if job.transport != "efa" and job.span_of("") == "many nodes" else "warning"


def _misspelt(groups: Iterable[list[Setting]]) -> Iterator[Finding]:
    unknown: dict[str, list[Setting]] = {}
    for group in groups:
        if group[0].name not in _known_names() and _looks_ours(group[0].name):
            unknown.setdefault(group[0].name, []).extend(group)
    for name, group in list(unknown.items())[:_MAX_SPELLING_CHECKS]:
        if meant := _meant(name):
            summary = f"{name} is not a variable that anything reads, so it has no effect."
            yield _finding("setting-misspelt", "warning", summary, f"Write {meant}.", group)


@cache
def _known_names() -> frozenset[str]:
    text = Path(__file__).with_name("variables.txt").read_text(encoding="utf-8")
    return frozenset(text.partition("\n")[2].split())


def _looks_ours(name: str) -> bool:
    """RCCL_ and the like belong to other libraries, which copy NCCL's names."""
    prefix = name.upper().partition("_")[0]
    return prefix in ("FI", "OFI", "TORCH", "RDMAV") or set(prefix) == set("NCL")


def _meant(name: str) -> str | None:
    """The known name at most two slips away. Any further and it may be a newer variable."""
    for known in get_close_matches(name.upper(), _known_names(), n=1, cutoff=0.8):
        edits = SequenceMatcher(None, name.upper(), known).get_opcodes()
        slips = sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
        if slips <= 2:
            return known
    return None


def _finding(
    id: str, severity: Severity, summary: str, remedy: str, group: list[Setting]
) -> Finding:
    hosts = sorted({host for setting in group for host in setting.hosts if host}, key=natural_key)
    evidence = tuple(setting.line for setting in group[:3])
    return Finding(
        id=id,
        severity=severity,
        summary=safe(summary),
        remedy=remedy,
        nodes=tuple(hosts),
        evidence=evidence,
        action="fix",
        count=len(hosts) or 1,
    )
