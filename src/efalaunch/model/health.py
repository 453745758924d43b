"""The last verdict on a node, as it is kept with the cluster."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

NodeHealth = Literal["good", "bad", "unknown"]

#: Findings that only EC2 can tell of, so that no test on the node disproves them.
FROM_EC2 = frozenset({"scheduled-event", "status-impaired"})


@dataclass(frozen=True)
class LastVerdict:
    """A node that nothing has judged is unknown."""

    health: NodeHealth = "unknown"
    #: The ids of the findings for which it is bad.
    causes: tuple[str, ...] = ()
    #: When it last changed. Looking again and finding the same leaves this alone.
    since: datetime | None = None
