"""Software versions, and nodes whose versions differ from most."""

from collections import Counter
from collections.abc import Iterator

from efalaunch.checks.catalog.efa import LIBFABRIC_VERSION
from efalaunch.checks.catalog.gpus import INVENTORY
from efalaunch.checks.catalog.host import HOST
from efalaunch.checks.catalog.software import INSTALLED, MPI_VERSION, Selection
from efalaunch.checks.check import Check, Subject, error, fault, warning
from efalaunch.checks.readings import Answers, UnknownError, not_understood
from efalaunch.model.findings import Finding

#: Ranks that disagree on these can hang, or fall back to a slower path.
_MUST_MATCH = {
    "driver": "NVIDIA driver",
    "nccl": "NCCL",
    "plugin": "aws-ofi-nccl",
    "libfabric": "libfabric",
}
_SHOULD_MATCH = {
    "kernel": "kernel",
    "vbios": "VBIOS",
    "cuda": "CUDA",
    "mpi": "Open MPI",
    "efa_driver": "EFA driver",
    "efa_installer": "EFA installer",
}
_REMEDY = "Start every node from the same image, and turn off unattended upgrades."


def versions_of(answers: Answers, chosen: Selection) -> dict[str, str]:
    """The version of each component that the node reported."""
    inventory, host = answers.get(INVENTORY), answers.get(HOST)
    cards = inventory.cards if inventory else ()
    cuda = chosen.tests.cuda if chosen.tests else None
    # A plugin built from a branch names no version, but its checksum still shows a difference.
    checksum = chosen.plugin.target.partition(" ")[0] if chosen.plugin else ""
    found = {
        "driver": cards[0].driver if cards else None,
        "nccl": chosen.nccl_version,
        "plugin": chosen.plugin_version or (f"cksum {checksum}" if checksum.isdigit() else None),
        "libfabric": answers.get(LIBFABRIC_VERSION),
        "kernel": host.kernel if host else None,
        "vbios": ", ".join(sorted({card.vbios for card in cards if card.vbios})),
        "cuda": f"{cuda[0]}.{cuda[1]}" if cuda else None,
        "mpi": answers.get(MPI_VERSION),
        "efa_driver": host.efa_driver if host else None,
        "efa_installer": host.efa_installer if host else None,
    }
    return {component: version for component, version in found.items() if version}


class _VersionOf:
    """One object for each component, so that its tally is made once."""

    def __init__(self, component: str) -> None:
        self._component = component

    def __call__(self, node: Subject) -> list[str]:
        return list(filter(None, [node.versions.get(self._component)]))


_VERSION_OF = {component: _VersionOf(component) for component in _MUST_MATCH | _SHOULD_MATCH}


def _drift(component: str, own: str, tally: Counter[str]) -> Iterator[Finding]:
    if len(tally) == 1 or tally[own] * 2 > tally.total():
        return
    name = (_MUST_MATCH | _SHOULD_MATCH)[component]
    ranked = tally.most_common(8)
    evidence = [f"{version}: {count} of {tally.total()} nodes" for version, count in ranked]
    usual, count = ranked[0]
    has_majority = count * 2 > tally.total()
    if has_majority:
        summary = f"The {name} version is {own}, where most nodes have {usual}."
    else:
        summary = f"The {name} version differs between nodes, and none is in the majority."
    if component not in _MUST_MATCH:
        yield warning("version-drift", summary, _REMEDY, evidence)
    elif has_majority:
        yield fault("version-drift", summary, "replace", f"Replace the node. {_REMEDY}", evidence)
    else:
        yield error("version-drift", summary, _REMEDY, evidence)


def _judge(node: Subject) -> Iterator[Finding]:
    for component, own in node.versions.items():
        yield from _drift(component, own, node.peers.tally(_VERSION_OF[component]))
    node.probe.require(INVENTORY, INSTALLED, LIBFABRIC_VERSION)
    for card in node.probe[INVENTORY].cards:
        if not card.driver:
            raise not_understood("nvidia-smi", card.line)
    # NCCL may be linked into the tests. It is a gap only where other nodes have a library.
    if "nccl" not in node.versions and node.peers.tally(_VERSION_OF["nccl"]):
        raise UnknownError("the node has no versioned libnccl, as others do")


DRIFT = Check(
    "version drift",
    (INVENTORY, HOST, INSTALLED, LIBFABRIC_VERSION, MPI_VERSION),
    _judge,
    {
        "version-drift": f"Error: {', '.join(_MUST_MATCH.values())} differs from the majority; "
        f"with no majority nobody is blamed. Warning: {', '.join(_SHOULD_MATCH.values())}."
    },
)
