"""GPU memory: ECC errors, and the rows and pages that are set aside after them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks import smi
from efalaunch.checks.catalog.gpus import INVENTORY, cards_of, lost_gpus, require_every_gpu
from efalaunch.checks.catalog.host import is_another_type
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Reading, UnknownError, whole_number
from efalaunch.model.findings import Finding

#: These retire whole pages. Row remapping came with Ampere.
_BEFORE_AMPERE = re.compile(r"\b(?:T4G?|V100S?)\b")


class Ecc(NamedTuple):
    """One GPU's ECC state. None is a feature that it lacks."""

    enabled: bool | None
    uncorrected: int | None
    lifetime_uncorrected: int | None
    corrected: int | None
    retirement_pending: bool | None


class Remap(NamedTuple):
    """One GPU's row remapper."""

    failed: bool | None
    pending: bool | None


def _ecc(row: list[str]) -> tuple[int, Ecc]:
    index, mode, now, ever, corrected, pending = row
    return whole_number(index), Ecc(
        smi.flag(mode),
        smi.count(now),
        # The lifetime count lives in the infoROM, and may be unreadable on a GPU that works.
        smi.count(ever) if ever.isdigit() else None,
        smi.count(corrected),
        smi.flag(pending),
    )


def _remap(row: list[str]) -> tuple[str, Remap]:
    bus_id, failed, pending = row
    return bus_id.upper(), Remap(smi.flag(failed), smi.flag(pending))


ECC_STATE = Reading(
    "ecc",
    "nvidia-smi",
    "exec "
    + smi.query(
        "index",
        "ecc.mode.current",
        "ecc.errors.uncorrected.volatile.total",
        "ecc.errors.uncorrected.aggregate.total",
        "ecc.errors.corrected.volatile.total",
        "retired_pages.pending",
    ),
    lambda output: smi.table(output, _ecc),
)
REMAPS = Reading(
    "remaps",
    "nvidia-smi",
    "exec "
    + smi.query("gpu_bus_id", "remapped_rows.failure", "remapped_rows.pending", of="remapped-rows"),
    lambda output: smi.table(output, _remap),
)


def _uncorrected(counts: dict[int, int], when: str) -> Iterator[Finding]:
    if hit := {index: count for index, count in counts.items() if count > 0}:
        yield fault(
            "gpu-ecc",
            f"{smi.gpu_list(hit)} had uncorrectable memory errors {when}.",
            "replace",
            "Replace the node. A reboot clears the count; do not keep a node on which it returns.",
            (f"GPU {index}: {count} uncorrectable" for index, count in hit.items()),
        )


def _require_counts(node: Subject, state: smi.Rows[int, Ecc]) -> None:
    state.require_understood()
    answered = [
        index
        for index, ecc in state.items()
        if ecc.uncorrected is not None
        or ecc.enabled is False
        or (ecc.enabled is None and not node.is_p_family)
    ]
    require_every_gpu(node, answered, state.lost)


def _judge_ecc(node: Subject) -> Iterator[Finding]:
    state = node.probe[ECC_STATE]
    yield from _uncorrected({i: e.uncorrected or 0 for i, e in state.items()}, "since boot")
    if off := [index for index, ecc in state.items() if ecc.enabled is False]:
        summary = f"ECC is off on {smi.gpu_list(off)}, so memory errors would go unseen."
        remedy = "Run `sudo nvidia-smi -e 1` and reboot."
        if node.is_p_family and not is_another_type(node):
            yield fault("gpu-ecc", summary, "fix", remedy)
        else:
            yield warning("gpu-ecc-off", summary, remedy)
    worn = {
        index: f"GPU {index}: {ecc.corrected or 0} corrected since boot, "
        f"{ecc.lifetime_uncorrected or 0} uncorrectable in its life"
        for index, ecc in state.items()
        if (ecc.corrected or ecc.lifetime_uncorrected) and not ecc.uncorrected
    }
    if worn:
        yield warning(
            "gpu-ecc-history",
            f"{smi.gpu_list(worn)} had memory errors that were corrected or came before this boot.",
            "Nothing is needed unless the counts keep growing.",
            worn.values(),
        )
    _require_counts(node, state)


def _judge_new_ecc(node: Subject) -> Iterator[Finding]:
    state = node.latest[ECC_STATE]
    earlier = node.probe.get(ECC_STATE)
    if state.lost and not (earlier is not None and earlier.lost):
        yield lost_gpus(state.lost, " during the tests")
    before = {i: e.uncorrected or 0 for i, e in earlier.items()} if earlier else {}
    growth = {i: (e.uncorrected or 0) - before.get(i, 0) for i, e in state.items()}
    yield from _uncorrected(growth, "during the tests")
    _require_counts(node, state)


def _awaiting_reset(indexes: list[int]) -> Iterator[Finding]:
    if indexes:
        yield fault(
            "row-remap",
            f"Faulty memory on {smi.gpu_list(indexes)} stays in use until the next reset.",
            "reboot",
            "Reboot the node and verify again.",
        )


def _judge_remaps(node: Subject) -> Iterator[Finding]:
    gpus = [card.gpu for card in cards_of(node)]
    if all(_BEFORE_AMPERE.search(gpu.name) for gpu in gpus):
        pages = node.probe[ECC_STATE]
        yield from _awaiting_reset([i for i, ecc in pages.items() if ecc.retirement_pending])
        pages.require_understood()
        return
    by_bus = node.probe[REMAPS]
    state = {gpu.index: by_bus[gpu.bus_id.upper()] for gpu in gpus if gpu.bus_id.upper() in by_bus}
    if failed := [index for index, remap in state.items() if remap.failed]:
        yield fault(
            "row-remap",
            f"{smi.gpu_list(failed)} failed to remap a faulty memory row.",
            "replace",
            "Replace the node: no reset repairs this.",
        )
    yield from _awaiting_reset([i for i, r in state.items() if r.pending and not r.failed])
    by_bus.require_understood()
    require_every_gpu(node, state, by_bus.lost)
    if node.is_p_family and any(None in remap for remap in state.values()):
        raise UnknownError("nvidia-smi reported N/A")


ECC = Check(
    "ECC errors",
    (INVENTORY, ECC_STATE),
    _judge_ecc,
    {
        "gpu-ecc": "Error: an uncorrectable error since boot, or ECC off on a type with NVLink.",
        "gpu-ecc-off": "Warning: ECC off on any other type.",
        "gpu-ecc-history": "Warning: corrected errors, or uncorrectable ones before this boot.",
    },
)
NEW_ECC = Check(
    "ECC errors under load",
    (ECC_STATE,),
    _judge_new_ecc,
    {
        "gpu-ecc": "Error: an uncorrectable error during the tests.",
        "gpu-missing": "Error: a GPU was lost during the tests.",
    },
)
ROW_REMAPS = Check(
    "row remaps",
    (INVENTORY, ECC_STATE, REMAPS),
    _judge_remaps,
    {"row-remap": "Error: a remap failed, or a remap or page retirement awaits a reset."},
)
