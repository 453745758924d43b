"""The index of a folder that `diagnose --cluster` filled: which node gave which files."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from efalaunch.diagnosis.citation import cite, safe
from efalaunch.diagnosis.job import Claim, claim
from efalaunch.diagnosis.observations import Observations
from efalaunch.errors import UsageError
from efalaunch.util.text import name_list, read_text

INDEX = "collected.json"
VERSION = 1
_MAX_INDEX_BYTES = 64 << 20
_ERROR_COUNTERS = ("_err", "_drops", "timeout_events", "unresponsive_remote", "impaired_remote")


@dataclass(frozen=True)
class CollectedNode:
    """One node, and what it gave besides files."""

    #: Its files are in the folder of this name.
    name: str
    hostname: str
    address: str
    instance_id: str = ""
    #: Why it gave nothing, if so.
    error: str = ""
    #: The global rank of each process, by its id.
    ranks: dict[str, int] = field(default_factory=dict)
    #: Two readings of each EFA counter, by `device/counter`.
    counters: dict[str, list[int]] = field(default_factory=dict)


def index_text(cluster: str, nodes: list[CollectedNode]) -> str:
    """The content of INDEX."""
    index = {"version": VERSION, "cluster": cluster, "nodes": [asdict(node) for node in nodes]}
    return json.dumps(index, indent=1) + "\n"


def read_index(folders: list[Path], seen: Observations, claims: list[Claim]) -> dict[Path, str]:
    """Add what any index in these folders says. Returns the host of each node's folder."""
    hosts = {}
    for path in (folder / INDEX for folder in folders):
        if not path.is_file():
            continue
        seen.collected = True
        try:
            index = json.loads(read_text(path, "index", _MAX_INDEX_BYTES))
            if index["version"] > VERSION:
                raise UsageError(f"{path} is from a newer efalaunch.", "Upgrade efalaunch.")
            for node in (CollectedNode(**node) for node in index["nodes"]):
                host = hosts[path.parent / node.name] = safe(node.hostname or node.address)
                claims += _add(node, host, safe(str(path)), seen)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise UsageError(f"{path} is damaged.", "Collect again, or remove it.") from None
    return hosts


def _add(node: CollectedNode, host: str, place: str, seen: Observations) -> list[Claim]:
    seen.aliases[node.address] = host
    if node.instance_id:
        seen.instances[safe(node.instance_id)] = host
    for pid, rank in node.ranks.items():
        seen.named_hosts[int(rank)] = host
        seen.process_ranks[host, int(pid)] = int(rank)
    if node.error:
        detail = f"It is {node.name}" + f" ({node.instance_id})" * bool(node.instance_id) + "."
        return [claim("node-unreachable", host, [cite(place, node.error)], detail)]
    grown = {
        name: f"{name} from {first} to {second}"
        for name, (first, second) in node.counters.items()
        if second > first and any(part in name for part in _ERROR_COUNTERS)
    }
    lines = [cite(place, f"{node.name}: {name_list(grown.values())}")]
    return [claim("efa-counters", host, lines)] if grown else []
