"""Launch EFA GPU clusters on AWS, prove that they work, and leave nothing billing.

The imports below are the Python interface, and its only list. They are read from this source and
carried out on first use, so that a command pays only for the libraries that it needs. Each function
also takes the fields of its options as plain keywords: `up(type="p5.48xlarge", count=2, ttl="8h")`.
"""

import ast
from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from efalaunch.api.allow import Allowed as Allowed
    from efalaunch.api.allow import allow as allow
    from efalaunch.api.ami import Ami as Ami
    from efalaunch.api.ami import ami as ami
    from efalaunch.api.capacity import Capacity as Capacity
    from efalaunch.api.capacity import capacity as capacity
    from efalaunch.api.cp import Copied as Copied
    from efalaunch.api.cp import cp as cp
    from efalaunch.api.diagnose import diagnose as diagnose
    from efalaunch.api.down import Downed as Downed
    from efalaunch.api.down import down as down
    from efalaunch.api.exec import ExecResult as ExecResult
    from efalaunch.api.exec import exec as exec
    from efalaunch.api.health import health as health
    from efalaunch.api.health import watch_health as watch_health
    from efalaunch.api.hostfile import Hostfile as Hostfile
    from efalaunch.api.hostfile import hostfile as hostfile
    from efalaunch.api.infra import Infra as Infra
    from efalaunch.api.infra import InfraDestroyed as InfraDestroyed
    from efalaunch.api.infra import infra_deploy as infra_deploy
    from efalaunch.api.infra import infra_destroy as infra_destroy
    from efalaunch.api.infra import infra_status as infra_status
    from efalaunch.api.keeping import Question as Question
    from efalaunch.api.launch import accept as accept
    from efalaunch.api.launch import preview as preview
    from efalaunch.api.launch import up as up
    from efalaunch.api.ls import Listing as Listing
    from efalaunch.api.ls import ls as ls
    from efalaunch.api.reboot import reboot as reboot
    from efalaunch.api.repairs import Repaired as Repaired
    from efalaunch.api.replace import replace as replace
    from efalaunch.api.report import rejudge as rejudge
    from efalaunch.api.resize import resize as resize
    from efalaunch.api.results import Preview as Preview
    from efalaunch.api.results import Result as Result
    from efalaunch.api.ssh import open_shell as open_shell
    from efalaunch.api.ssh_config import SshConfig as SshConfig
    from efalaunch.api.ssh_config import ssh_config as ssh_config
    from efalaunch.api.status import ClusterStatus as ClusterStatus
    from efalaunch.api.status import status as status
    from efalaunch.api.ttl import Deadline as Deadline
    from efalaunch.api.ttl import ttl as ttl
    from efalaunch.api.types import InstanceTypes as InstanceTypes
    from efalaunch.api.types import types as types
    from efalaunch.api.verify import verify as verify
    from efalaunch.cluster.lifecycle.changes import Change as Change
    from efalaunch.errors import AwsError as AwsError
    from efalaunch.errors import CredentialsError as CredentialsError
    from efalaunch.errors import EfalaunchError as EfalaunchError
    from efalaunch.errors import UsageError as UsageError
    from efalaunch.model.capacity import CapacityOptions as CapacityOptions
    from efalaunch.model.cluster import Cluster as Cluster
    from efalaunch.model.cluster import Node as Node
    from efalaunch.model.findings import Finding as Finding
    from efalaunch.model.health import HealthOptions as HealthOptions
    from efalaunch.model.health import WatchOptions as WatchOptions
    from efalaunch.model.options import AccessOptions as AccessOptions
    from efalaunch.model.options import AwsOptions as AwsOptions
    from efalaunch.model.options import JudgeOptions as JudgeOptions
    from efalaunch.model.options import LaunchOptions as LaunchOptions
    from efalaunch.model.options import TargetOptions as TargetOptions
    from efalaunch.model.options import VerifyOptions as VerifyOptions
    from efalaunch.model.progress import Progress as Progress
    from efalaunch.model.version import __version__ as __version__
    from efalaunch.monitor.result import Health as Health

if not TYPE_CHECKING:
    _HOMES = {
        alias.name: statement.module
        for statement in ast.walk(ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("efalaunch.")
        for alias in statement.names
        if alias.asname
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'efalaunch' has no attribute {name!r}")
        value = getattr(import_module(_HOMES[name]), name)
        if isinstance(value, FunctionType):
            value = import_module("efalaunch.api.arguments").with_keywords(value)
            # Pickle finds a function by this, as multiprocessing needs.
            value.__module__ = __name__
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
