"""`dcgmi diag`, in the table of DCGM 4."""

import re

from efalaunch.sim.node.calls import Call, ExitError
from efalaunch.sim.node.node import Node

_LEVELS = {"1": 1, "short": 1, "2": 2, "medium": 2, "3": 3, "long": 3, "4": 4, "xlong": 4}
#: Each test's heading, and the first level that runs it.
_TESTS = (
    ("Deployment", "software", 1),
    ("Hardware", "memory", 2),
    ("Integration", "pcie", 2),
    ("Stress", "targeted_stress", 3),
)
_FOUND_A_FAULT = 226
_NOTE_WIDTH = 45
_REMAP_FAILED = "had uncorrectable memory errors and row remapping failed."


def dcgmi(call: Call) -> int:
    """`dcgmi diag -r LEVEL`, and `--version`."""
    node, arguments = call.node, " ".join(call.argv[1:])
    if arguments in ("-v", "--version"):
        call.out(f"\ndcgmi  version: {node.image.dcgm}\n")
        return 0
    found = re.fullmatch(r"diag (?:-r|--run) ?(\w+)", arguments)
    if not found or found[1] not in _LEVELS:
        raise ExitError(1, "PARSE ERROR: only `dcgmi diag -r LEVEL` is simulated")
    if not node.gpu_slots:
        raise ExitError(255, "Error: Unable to complete diagnostic: no GPUs were found.")
    rule = f"+{'-' * 27}+{'-' * 48}+"
    lines = ["Successfully ran diagnostic for group.", rule, _row("Diagnostic", "Result")]
    lines += [rule.replace("-", "="), _heading("Metadata", "|")]
    lines.append(_row("DCGM Version", str(node.image.dcgm)))
    lines.append(_row("Driver Version Detected", node.image.driver))
    failed = False
    for heading, test, level in _TESTS:
        if level <= _LEVELS[found[1]]:
            notes = [_notes(node, test, index) for index in range(len(node.gpu_slots))]
            failed |= any(notes)
            lines += [_heading(heading, "+"), *_results(test, notes)]
    call.out("\n".join([*lines, rule, ""]))
    if _LEVELS[found[1]] > 1:
        node.gpus.ran(range(len(node.gpu_slots)), 150)
    return _FOUND_A_FAULT if failed else 0


def _notes(node: Node, test: str, index: int) -> list[str]:
    """Why a GPU fails a test. DCGM asks more lanes of an L4 than any EC2 type gives it."""
    notes = list(filter(None, [_problem(node, test)])) if index == node.weak_gpu else []
    model = node.hardware.gpu
    if test == "pcie" and model and model.pcie_width < model.dcgm_width:
        # Once for pinned memory and once for unpinned. "Generation" is DCGM's own slip.
        notes += 2 * [
            f"GPU {index} is running at PCI link width {model.pcie_width}X, which is below the "
            f"minimum allowed link generation of {model.dcgm_width} (parameter 'min_pci_width') "
            "Check DCGM and system configuration. This error may be eliminated with an updated "
            "configuration."
        ]
    return notes


def _problem(node: Node, test: str) -> str:
    gpu = f"GPU {node.weak_gpu}"
    links_down = node.nvlinks_up(node.weak_gpu) < node.hardware.nvlinks
    problems = (
        ("software", node.fabric_manager == "failed", "Fabric Manager is not running."),
        ("software", bool(node.gpus.holders), f"{gpu} has other processes running on it."),
        ("software", node.has("row-remap"), f"{gpu} {_REMAP_FAILED}"),
        ("memory", node.has("ecc"), f"Detected 2 volatile double-bit ECC error(s) in {gpu}."),
        ("pcie", links_down, f"{gpu}'s NvLink link {node.hardware.nvlinks - 1} is currently down."),
        ("targeted_stress", node.has("throttle"), f"Thermal violations were detected for {gpu}."),
    )
    return next((text for name, present, text in problems if name == test and present), "")


def _results(test: str, notes: list[list[str]]) -> list[str]:
    lines = [_row(test, "Fail" if any(notes) else "Pass")]
    for index, own in enumerate(notes):
        lines.append(_row("", f"GPU{index}: {'Fail' if own else 'Pass'}"))
        for note in own:
            for start in range(0, len(note), _NOTE_WIDTH):
                label = "" if start else f"Warning: GPU{index}"
                lines.append(_row(label, note[start : start + _NOTE_WIDTH]))
    return lines


def _row(label: str, text: str) -> str:
    return f"| {label:26}| {text:47}|"


def _heading(name: str, edge: str) -> str:
    return f"{edge}{f'-----  {name}  ':-<27}+{'-' * 48}{edge}"
