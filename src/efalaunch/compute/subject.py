"""A GPU with its tests: what the speed judge and the vote both work on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from efalaunch.compute.output import Measurement
from efalaunch.model.record import Gpu


@dataclass(frozen=True, eq=False)
class Subject:
    """One GPU of the cluster."""

    node: str
    gpu: Gpu
    first: Measurement
    retest: Measurement | None = None
    instance_type: str | None = None
    driver: str | None = None
    #: Other work may have been running on it, so its speed says nothing.
    shared: bool = False

    @property
    def name(self) -> str:
        """How findings name it."""
        return f"GPU {self.gpu.index} ({self.gpu.uuid})"

    @property
    def tests(self) -> list[Measurement]:
        """In order."""
        return [self.first, self.retest] if self.retest else [self.first]

    @cached_property
    def main(self) -> Measurement:
        """The test that stands for it among its peers: the first, unless only the retest ended."""
        return next((test for test in self.tests if not test.error), self.first)


def grouped(subjects: Iterable[Subject], key: Callable[[Subject], Hashable]) -> list[list[Subject]]:
    """The subjects, in lists of those with the same key."""
    groups: dict[Hashable, list[Subject]] = defaultdict(list)
    for subject in subjects:
        groups[key(subject)].append(subject)
    return list(groups.values())
