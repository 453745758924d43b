"""The table of log signatures, loaded from causes/*.toml."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from efalaunch.model.findings import Action, Severity

#: Findings are listed by stage, so that a cause comes before what it leads to.
STAGES = (
    "fault", "set-up", "fallback", "stop", "communication", "consequence", "unexplained", "ending",
)  # fmt: skip


@dataclass(frozen=True)
class Cause:
    """What a finding id means, and what to do about it."""

    id: str
    severity: Severity
    stage: str
    summary: str
    remedy: str
    action: Action | None = None
    #: The host that logs it is itself at fault.
    blames: bool = False
    #: It is about how the job ended, which whoever ran the job knows without a log.
    about_job: bool = False
    #: Remedies that replace the usual one, by the conditions in remedies.py.
    remedy_if: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Signature:
    """One wording of a cause."""

    cause: Cause
    #: A literal that the line holds.
    key: str
    source: str
    sample: str
    near_miss: str
    severity: Severity
    #: Regular expressions that the line must also hold, and must not hold.
    needs: str = ""
    unless: str = ""
    #: Replaces the cause's own, where this wording says more. A row's `remedy_of` takes it from
    #: the first row of that key.
    remedy: str = ""
    action: Action | None = None
    #: A regular expression over the line and the next `reach` lines. Its groups fill in `detail`,
    #: a sentence for the summary, and the group `host` is the node that the line is about.
    #: The group `time` picks the earliest of several nodes' reports.
    capture: str = ""
    reach: int = 0
    #: How many lines before it `capture` also sees.
    back: int = 0
    detail: str = ""
    #: The group `rank` is a rank of the whole job, which ran on `host`.
    global_rank: bool = False
    #: The host that logs it is not the one that it is about.
    nameless: bool = False
    #: Jobs also outlive this, so it is only a warning if the log goes on or the job finished.
    survivable: bool = False
    #: A warning that failing jobs also give, so a log with nothing else is not called healthy.
    inconclusive: bool = False

    def matches(self, text: str) -> bool:
        """Whether a message is an instance of this signature."""
        return (
            self.key in text
            and (not self.needs or re.search(self.needs, text) is not None)
            and not (self.unless and re.search(self.unless, text))
        )


@cache
def _load() -> tuple[dict[str, Cause], tuple[Signature, ...]]:
    found: dict[str, Cause] = {}
    rows: list[Signature] = []
    for path in sorted(Path(__file__).with_name("causes").glob("*.toml")):
        for name, entry in tomllib.loads(path.read_text(encoding="utf-8")).items():
            wordings = entry.pop("signature", [])
            cause = found[name] = Cause(name, **entry)
            remedies = {row["key"]: row["remedy"] for row in reversed(wordings) if "remedy" in row}
            for row in wordings:
                if "remedy_of" in row:
                    row["remedy"] = remedies[row.pop("remedy_of")]
                rows.append(Signature(cause, **{"severity": cause.severity} | row))
    return found, tuple(rows)


def causes() -> dict[str, Cause]:
    """Every finding id of the reader, whether it comes from one line or from the whole log."""
    return _load()[0]


def signatures() -> tuple[Signature, ...]:
    """Every signature."""
    return _load()[1]
