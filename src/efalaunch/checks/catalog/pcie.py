"""The width of each GPU's PCIe link. Its generation is judged under load, with the samples."""

from collections.abc import Iterator

from efalaunch.checks import smi
from efalaunch.checks.catalog.gpus import INVENTORY, cards_of, require_every_gpu
from efalaunch.checks.catalog.host import is_another_type
from efalaunch.checks.catalog.sampler import SAMPLES, loaded_gpus
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import not_understood
from efalaunch.model.findings import Finding

FULL_WIDTH = 16

_REMEDY = "Replace the node: the link limits what the GPU can send and receive."


def _is_specified(node: Subject) -> bool:
    """G types have x8 links by design, and a GB200's GPUs do not use theirs for data."""
    return bool(node.hardware and node.hardware.pcie_generation) and not is_another_type(node)


def _judge_width(node: Subject) -> Iterator[Finding]:
    if not _is_specified(node):
        return
    widths = {c.gpu.index: c.pcie_width for c in cards_of(node) if c.pcie_width is not None}
    if narrow := {index: width for index, width in widths.items() if width < FULL_WIDTH}:
        yield fault(
            "pcie-link",
            f"The PCIe link of {smi.gpu_list(narrow)} is narrower than x{FULL_WIDTH}.",
            "replace",
            _REMEDY,
            (f"GPU {index}: x{width}" for index, width in narrow.items()),
        )
    for card in cards_of(node):
        if card.pcie_width is None:
            raise not_understood("nvidia-smi", card.line)


def _generations(node: Subject) -> list[int]:
    return [load.generation for load in node.latest[SAMPLES].values() if load.generation]


def _widths(node: Subject) -> list[int]:
    return [load.width for load in node.latest[SAMPLES].values() if load.width]


def _judge_under_load(node: Subject) -> Iterator[Finding]:
    if is_another_type(node):
        return
    loads = {i: load for i, load in node.latest[SAMPLES].items() if load.generation and load.width}
    generation, width = node.peers.usual(_generations), node.peers.usual(_widths)
    behind = {
        index: f"GPU {index}: Gen{load.generation} x{load.width}, where most have "
        f"Gen{generation} x{width}"
        for index, load in loads.items()
        if load.generation < generation or load.width < width
    }
    expected = node.hardware.pcie_generation if node.hardware else None
    if behind:
        summary = f"Under load, the PCIe link of {smi.gpu_list(behind)} is slower than most."
        if expected:
            yield fault("pcie-link", summary, "replace", _REMEDY, behind.values())
        else:
            remedy = "Replace the node if its bandwidth is low too."
            yield warning("pcie-link", summary, remedy, behind.values())
    # AWS does not publish the generation of a GPU's own link, so ours cannot fail every node.
    elif loads and expected and generation < expected:
        yield warning(
            "pcie-link",
            f"Under load, most GPUs run PCIe Gen{generation}, where Gen{expected} was expected.",
            "Ask AWS Support if the bandwidth is low too.",
        )
    if expected:
        loaded_gpus(node)
        require_every_gpu(node, loads)


WIDTH = Check(
    "PCIe links",
    (INVENTORY,),
    _judge_width,
    {"pcie-link": f"Error: under x{FULL_WIDTH} on P3dn, P4, P5 or P6-B200."},
)
UNDER_LOAD = Check(
    "PCIe links under load",
    (SAMPLES,),
    _judge_under_load,
    {
        "pcie-link": "Error on P3dn, P4, P5 and P6-B200, otherwise a warning: a lower generation "
        "or width than most GPUs. Warning: most are below the expected generation."
    },
)
