"""`diagnose`: explain a log, or a job that hangs."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from efalaunch.diagnosis.reader import Diagnosis, diagnose_logs
from efalaunch.errors import UsageError
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress

_MAX_APART = 3600


def diagnose(
    *logs: str | PathLike[str],
    type: str | None = None,
    env: str | PathLike[str] | None = None,
    cluster: str | None = None,
    save: str | PathLike[str] | None = None,
    apart: float = 10,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Read files, folders, or "-" for standard input, as the logs and dumps of one job.

    With an instance `type`, NIC count and bandwidth are judged too. `env` is a file of settings.
    With `cluster`, two readings are first taken from its nodes, `apart` seconds apart, and kept in
    the folder `save` or in a new one.
    """
    hardware = known_hardware(type) if type else None
    if cluster is None:
        require(save is None, "--save needs --cluster.", "Name the cluster to collect from.")
        return diagnose_logs(logs, hardware=hardware, env_file=env)
    require(0 <= apart <= _MAX_APART, "--apart is out of range.", f"Give 0 to {_MAX_APART}.")
    # Reading a log needs neither boto3 nor paramiko, which are slow to load.
    from efalaunch.api.collecting import collect

    place = None if save is None else Path(save)
    folder = collect(cluster, place, apart, access, aws, progress or Progress())
    try:
        return replace(
            diagnose_logs([folder, *logs], hardware=hardware, env_file=env), folder=folder
        )
    except UsageError as error:
        raise UsageError(
            error.message, f"What was collected is in {folder}: diagnose that."
        ) from None
