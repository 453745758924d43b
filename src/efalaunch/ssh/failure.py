"""Why a connection could not be made, and how long each reason is worth waiting out."""

from dataclasses import dataclass
from typing import Literal

from efalaunch.model.remote import Outcome, Trouble

#: `pending`: nothing vouches for its host key yet. `silent`: no answer, or a handshake cut short,
#: as MaxStartups does. `absent`: nothing listens there. `denied`: it refused our keys.
#: `stranger`: it showed another key than the pinned one. `rejected`: nothing will vouch for its
#: key, or our set-up is wrong. `lost`: the way to it has been given up. `rebooting`: its first boot
#: failed, and it is having another. `keyless`: it booted without our key, and will stay so.
Cause = Literal[
    "pending", "silent", "absent", "denied", "stranger", "rejected", "lost", "rebooting", "keyless"
]


class ConnectError(Exception):
    """A connection was not made. The message is a sentence for the user."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def refused(self) -> bool:
        """Whether authentication failed, in either direction."""
        return self.cause in ("denied", "stranger", "rejected", "keyless")

    @property
    def booting(self) -> bool:
        """Whether the host has not been tried, since it is not known to have booted."""
        return self.cause in ("pending", "rebooting")

    @property
    def outcome(self) -> Outcome:
        """What a script that needed the connection came to."""
        trouble: Trouble = "refused" if self.refused else "unreachable"
        return Outcome(None, trouble=trouble, detail=str(self), cut_off=self.cause == "lost")


@dataclass(frozen=True)
class Patience:
    """Seconds to keep trying, by cause."""

    silent: float = 30
    absent: float = 2
    denied: float = 0
    pending: float = 0
    stranger: float = 0
    rebooting: float = 0

    @classmethod
    def of(cls, connect_timeout: float | None) -> "Patience":
        """For a host that should be up. A timeout that the user chose is waited out in full."""
        return cls(connect_timeout, connect_timeout) if connect_timeout else cls()

    def limit(self, cause: Cause) -> float:
        """How long this cause may last."""
        return float(vars(self).get(cause, 0))
