"""`diagnose`: explain a log."""

from os import PathLike

from efalaunch.diagnosis.reader import Diagnosis, diagnose_logs
from efalaunch.model.hardware import known_hardware


def diagnose(
    *logs: str | PathLike[str], type: str | None = None, env: str | PathLike[str] | None = None
) -> Diagnosis:
    """Read files, folders, or "-" for standard input, as the logs of one job.

    With an instance `type`, NIC count and bandwidth are judged too. `env` is a file of settings.
    """
    return diagnose_logs(logs, hardware=known_hardware(type) if type else None, env_file=env)
