"""SSH through Session Manager, as `aws ssm start-session` does it (awscli's sessionmanager.py)."""

import json
import logging
import re
import shutil
import subprocess
from dataclasses import dataclass, field

from botocore.config import Config

from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError, UsageError

log = logging.getLogger("efalaunch.aws")

PLUGIN = "session-manager-plugin"
DOCUMENT = "AWS-StartSSHSession"

# Later versions take the session's token from a variable, where other users cannot read it.
_LAST_VERSION_WITHOUT_VARIABLE = (1, 2, 497, 0)
_VARIABLE = "AWS_SSM_START_SESSION_RESPONSE"
# Ending a session is a courtesy, and must not delay a teardown.
_HASTY = Config(retries={"total_max_attempts": 1}, connect_timeout=2, read_timeout=3)


@dataclass(frozen=True)
class PluginCall:
    """The program whose standard input and output are the tunnel."""

    session_id: str
    argv: list[str] = field(repr=False)
    environment: dict[str, str] = field(repr=False)


def find_plugin() -> str:
    """The plugin's path, or an error that says where to get it."""
    path = shutil.which(PLUGIN)
    if path is None:
        raise UsageError(
            f"--connect ssm needs {PLUGIN}, which is not on PATH.",
            "Install the Session Manager plugin for the AWS CLI, or use --connect eice.",
        )
    return path


class SessionManager:
    """Starts and ends SSH sessions."""

    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self._plugin = find_plugin()
        self._takes_variable = self._version() > _LAST_VERSION_WITHOUT_VARIABLE
        self.ssm = aws.client("ssm", _HASTY)

    def _version(self) -> tuple[int, ...]:
        try:
            said = subprocess.run(
                [self._plugin, "--version"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=30,
                check=True,
            ).stdout.strip()
        except (OSError, subprocess.SubprocessError) as error:
            raise UsageError(f"{self._plugin} does not run: {error}", "Install it again.") from None
        valid = re.fullmatch(rb"\d{1,9}(\.\d{1,9}){0,3}", said)
        return tuple(map(int, said.split(b"."))) if valid else ()

    def start(self, instance_id: str, port: int) -> PluginCall:
        """Open a session to a port of an instance."""
        aws = self._aws
        parameters = {"portNumber": [str(port)]}
        with translated("starting a Session Manager session"):
            answer = aws.ssm.start_session(
                Target=instance_id, DocumentName=DOCUMENT, Parameters=parameters
            )
        session = json.dumps(
            {
                "SessionId": answer["SessionId"],
                "TokenValue": answer["TokenValue"],
                "StreamUrl": answer["StreamUrl"],
            }
        )
        argv = [
            self._plugin,
            _VARIABLE if self._takes_variable else session,
            aws.region,
            "StartSession",
            aws.options.profile or "",
            json.dumps({"Target": instance_id, "DocumentName": DOCUMENT, "Parameters": parameters}),
            aws.ssm.meta.endpoint_url,
        ]
        environment = {_VARIABLE: session} if self._takes_variable else {}
        return PluginCall(answer["SessionId"], argv, environment)

    def end(self, session_id: str) -> None:
        """End a session now; otherwise it lingers until it idles out."""
        try:
            with translated("ending a Session Manager session"):
                self.ssm.terminate_session(SessionId=session_id)
        except EfalaunchError as error:
            log.debug("%s", error.message)
