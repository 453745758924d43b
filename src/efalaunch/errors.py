"""Errors that mean the tool could not go on. A bad node is a finding, never an exception."""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from efalaunch.model.findings import Finding


class ExitCode(IntEnum):
    """What the commands exit with."""

    OK = 0
    FAIL = 1
    USAGE = 2
    INCONCLUSIVE = 3
    AWS = 4
    BUG = 70
    INTERRUPTED = 130


class EfalaunchError(Exception):
    """A cause, and the next step for whoever reads it."""

    exit_code = ExitCode.USAGE

    def __init__(self, message: str, remedy: str = "", findings: Sequence["Finding"] = ()) -> None:
        super().__init__(f"{message} {remedy}".strip())
        self.message = message
        self.remedy = remedy
        self.findings = tuple(findings)


class UsageError(EfalaunchError):
    """Bad usage, input or set-up, a preflight refusal included."""


class CredentialsError(UsageError):
    """AWS no longer takes the credentials, or never did."""


class AwsError(EfalaunchError):
    """AWS could not deliver: capacity, quota at launch, an outage."""

    exit_code = ExitCode.AWS


class CapacityError(AwsError):
    """There is no room for the instances, in the zone, the quota or the reservation."""


class EvidenceError(EfalaunchError):
    """The evidence could not be kept, so the run proves nothing."""

    exit_code = ExitCode.INCONCLUSIVE
