"""Launch EFA GPU clusters on AWS, prove that they work, and leave nothing billing.

The names here are the Python interface. Each is imported on first use, so that a command pays
only for the libraries that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from efalaunch.api.launching import accept as accept
    from efalaunch.api.launching import preview as preview
    from efalaunch.api.launching import up as up
    from efalaunch.api.logs import diagnose as diagnose
    from efalaunch.api.rejudging import rejudge as rejudge
    from efalaunch.api.removing import down as down
    from efalaunch.api.results import Preview as Preview
    from efalaunch.api.results import Result as Result
    from efalaunch.api.verifying import verify as verify
    from efalaunch.errors import AwsError as AwsError
    from efalaunch.errors import EfalaunchError as EfalaunchError
    from efalaunch.errors import UsageError as UsageError
    from efalaunch.model.findings import Finding as Finding
    from efalaunch.model.options import AccessOptions as AccessOptions
    from efalaunch.model.options import AwsOptions as AwsOptions
    from efalaunch.model.options import JudgeOptions as JudgeOptions
    from efalaunch.model.options import LaunchOptions as LaunchOptions
    from efalaunch.model.options import TargetOptions as TargetOptions
    from efalaunch.model.options import VerifyOptions as VerifyOptions
    from efalaunch.model.progress import Progress as Progress
    from efalaunch.model.version import __version__ as __version__

_NAMES = {
    "api.launching": ("accept", "preview", "up"),
    "api.logs": ("diagnose",),
    "api.rejudging": ("rejudge",),
    "api.removing": ("down",),
    "api.results": ("Preview", "Result"),
    "api.verifying": ("verify",),
    "errors": ("AwsError", "EfalaunchError", "UsageError"),
    "model.findings": ("Finding",),
    "model.options": (
        "AccessOptions",
        "AwsOptions",
        "JudgeOptions",
        "LaunchOptions",
        "TargetOptions",
        "VerifyOptions",
    ),
    "model.progress": ("Progress",),
    "model.version": ("__version__",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'efalaunch' has no attribute {name!r}")
        return getattr(import_module(f"efalaunch.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
