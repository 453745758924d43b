"""A job as its logs show it, and the claims that can be made about its hosts."""

from collections.abc import Iterable
from dataclasses import dataclass

from efalaunch.diagnosis.hosts import HostEvidence, Span, combined, evidence_of, span_of
from efalaunch.diagnosis.observations import UNNAMED, Observations
from efalaunch.diagnosis.signatures import Signature, causes
from efalaunch.model.findings import Severity, Transport
from efalaunch.model.hardware import Hardware
from efalaunch.util.text import natural_key

#: The place in the order of reading of a claim that rests on no single error line.
LAST = 1 << 100
_WIDEST_FIRST: tuple[Span, ...] = ("many nodes", "maybe", "one node")
TCP_PROVIDERS = {"tcp", "sockets", "udp", "net"}


@dataclass(frozen=True)
class Claim:
    """One cause on one host. Claims of the same cause and severity merge into a finding."""

    id: str
    severity: Severity
    host: str
    lines: tuple[tuple[int, str], ...]
    count: int = 1
    #: Follows the cause's summary.
    detail: str = ""
    signature: Signature | None = None
    #: The global rank that logged it, where a host is not known or is not enough.
    rank: int | None = None
    #: Replaces the cause's and the signature's.
    remedy: str = ""
    #: Its detail and lines go first in the finding.
    leads: bool = False
    names_culprit: bool = False


def claim(id: str, host: str, lines: Iterable[str], detail: str = "") -> Claim:
    """A claim that follows from facts, at its cause's usual severity."""
    cited = tuple((LAST, line) for line in lines)
    return Claim(id, causes()[id].severity, host, cited, detail=detail)


class Job:
    """The observations, with each host summed up."""

    def __init__(
        self, seen: Observations, hardware: Hardware | None, bare_proof: bool = False
    ) -> None:
        self.seen, self.hardware = seen, hardware
        names = sorted(seen.hosts, key=natural_key)
        self.hosts = {name: evidence_of(seen.hosts[name], seen, bare_proof) for name in names}
        self.transport = combined(host.transport for host in self.hosts.values())
        self._said: dict[str, dict[str, list[str]]] = {}
        networked = sum(1 for n, h in self.hosts.items() if n and (h.networks or h.providers))
        listed = max((len({rank.host for rank in t.ranks}) for t in seen.tables.tables), default=0)
        self._spans = {name: span_of(seen.hosts[name], networked, listed) for name in names}
        shown = {self._spans[n] for n, h in self.hosts.items() if h.transport != "unknown"}
        self._usual_span = next((span for span in _WIDEST_FIRST if span in shown), _WIDEST_FIRST[0])

    @property
    def on_another_fabric(self) -> bool:
        """Whether the job uses InfiniBand or the like, where advice on EFA does not apply."""
        return self.transport == "ib" or any(map(uses_another_fabric, self.hosts.values()))

    def transport_of(self, name: str) -> Transport:
        """A host's transport; for a line of no known host, the job's."""
        own = self.hosts[name].transport if name in self.hosts else "unknown"
        return self.transport if own == "unknown" and name == UNNAMED else own

    def span_of(self, name: str) -> Span:
        """Whether a host's job spans nodes."""
        return self._spans[name] if name and name in self._spans else self._usual_span

    def said(self, kind: str) -> dict[str, list[str]]:
        """Each value of a fact with the hosts that gave it, the most common first."""
        if kind in self._said:
            return self._said[kind]
        found: dict[str, list[str]] = {}
        for name in self.hosts:
            for value in self.seen.hosts[name].said(kind):
                found.setdefault(value, []).append(name)
        self._said[kind] = dict(sorted(found.items(), key=lambda item: -len(item[1])))
        return self._said[kind]

    def line(self, host: str, kind: str, value: str) -> str:
        """The first line on which a host gave a value."""
        return self.seen.hosts[host].said(kind)[value]


def uses_another_fabric(host: HostEvidence) -> bool:
    """Whether libfabric runs on a fast network that is not EFA, such as Slingshot."""
    return host.transport == "libfabric-other" and not host.providers & TCP_PROVIDERS
