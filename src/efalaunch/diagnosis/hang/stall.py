"""What one kind of evidence says of a hang, before ranks are joined to hosts."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from efalaunch.util.text import name_list, plural

#: How a rank holds the others up: it has not made the call, it made it and did not finish, it
#: made another call, or nothing was heard from it.
Kind = Literal["absent", "stuck", "mismatch", "silent"]

_Value = TypeVar("_Value", bound=Hashable)

#: Operations to which every rank must pass as many elements, as `operation_name` spells them.
SAME_SIZE = frozenset(
    {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
)
_SPELLINGS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "allgatherbase": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoallbase": "all_to_all",
    "allreducebarrier": "barrier",
}


@dataclass(frozen=True)
class Suspect:
    """Ranks that hold the job up in the same way."""

    ranks: tuple[int, ...]
    kind: Kind
    #: What they did, to follow their names: "never entered all_reduce 9 of group 0".
    deed: str
    #: How many ranks wait for them.
    waiting: int = 0
    evidence: tuple[str, ...] = ()
    #: Sentences on where in the program it happened.
    where: str = ""


@dataclass(frozen=True)
class Stall:
    """A job that stands still. With no suspects, `note` says why nobody can be named."""

    suspects: tuple[Suspect, ...] = ()
    note: str = ""
    evidence: tuple[str, ...] = ()
    #: Why nobody is named: every rank made the same call, the calls differ and no side is the
    #: larger, or too few ranks were heard.
    doubt: Literal["level", "split", "fragment"] = "fragment"


def operation_name(name: str) -> str:
    """One spelling for `nccl:_all_gather_base`, `_ALLGATHER_BASE` and the like."""
    bare = name.rpartition(":")[2].partition(" ")[0].lower().strip("_")
    return _SPELLINGS.get(bare.replace("_", ""), bare)


def rank_list(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 8-15 and 17'."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown: list[str] = []
    for index, run in enumerate(runs):
        if len(shown) >= 6:
            shown.append(f"{sum(map(len, runs[index:]))} more")
            break
        shown += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' * (len(ordered) != 1)} {name_list(shown, len(shown))}"


def sides(values: Mapping[int, _Value]) -> list[tuple[_Value, list[int]]]:
    """Each value with the ranks that have it, the most common first."""
    found: dict[_Value, list[int]] = {
        value: [] for value, _ in Counter(values.values()).most_common()
    }
    for rank in sorted(values):
        found[values[rank]].append(rank)
    return list(found.items())


def disagreement(calls: Mapping[int, str], place: str, lines: Mapping[int, str]) -> Stall | None:
    """The ranks whose call differs from most ranks'. `place` names the collective."""
    (usual, most), *others = sides(calls)
    if not others:
        return None
    if len(most) == len(others[0][1]):
        parts = [(usual, most), *others][:3]
        told = "; ".join(f"{rank_list(ranks)} called {call}" for call, ranks in parts)
        evidence = tuple(lines[ranks[0]] for _, ranks in parts)
        return Stall(note=f"The calls differ at {place}: {told}.", evidence=evidence, doubt="split")
    return Stall(
        tuple(
            Suspect(
                tuple(ranks),
                "mismatch",
                f"called {call} as {place}, where {plural(len(most), 'rank')} called {usual}",
                evidence=(lines[ranks[0]], lines[most[0]]),
            )
            for call, ranks in others
        )
    )
