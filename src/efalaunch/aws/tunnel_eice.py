"""SSH through an EC2 Instance Connect Endpoint: a WebSocket to a presigned URL.

No SDK models OpenTunnel. Its parameters are those of the AWS CLI's `ec2instanceconnect` package.
"""

import logging
import os
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlencode

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.errors import AwsError, UsageError
from efalaunch.util.text import printable

log = logging.getLogger("efalaunch.aws")

#: AWS ends a tunnel after this many seconds, whatever it carries.
MAX_TUNNEL_SECONDS = 3600

_USABLE = ["create-complete", "update-in-progress", "update-failed", "update-complete"]
_URL_SECONDS = 60
_FRAME_BYTES = 65_000

# The library logs the URL, which is a credential for a minute.
_quiet = logging.Logger("efalaunch.aws.websocket", logging.CRITICAL)


class ConnectEndpoint:
    """The endpoint of a VPC."""

    def __init__(self, aws: Aws, vpc_id: str, subnet_id: str) -> None:
        with translated("looking for an Instance Connect Endpoint"):
            pages = aws.ec2.get_paginator("describe_instance_connect_endpoints").paginate(
                Filters=[
                    {"Name": "state", "Values": _USABLE},
                    {"Name": "vpc-id", "Values": [vpc_id]},
                ]
            )
            found = [entry for page in pages for entry in page["InstanceConnectEndpoints"]]
        if not found:
            raise UsageError(
                f"{vpc_id} has no Instance Connect Endpoint that is ready.",
                "Run `efalaunch infra deploy --connect-endpoint`, or choose another --connect.",
            )
        chosen = min(found, key=lambda entry: entry["SubnetId"] != subnet_id)
        fips = getattr(aws.ec2.meta.config, "use_fips_endpoint", False)
        self._aws = aws
        self._id = chosen["InstanceConnectEndpointId"]
        self._host = chosen.get("FipsDnsName") if fips else chosen["DnsName"]
        if not self._host:
            raise UsageError(f"{self._id} has no FIPS address.", "Unset AWS_USE_FIPS_ENDPOINT.")
        # Whoever points the SDK at a plain-HTTP endpoint has no certificate for this one either.
        self._secure = not (aws.endpoint or "").startswith("http://")

    def signed_url(self, address: str, port: int) -> str:
        """A URL that opens one tunnel within the next minute."""
        query = urlencode(
            {
                "instanceConnectEndpointId": self._id,
                "remotePort": port,
                "privateIpAddress": address,
                "maxTunnelDuration": MAX_TUNNEL_SECONDS,
            }
        )
        url = f"{'wss' if self._secure else 'ws'}://{self._host}/openTunnel?{query}"
        request = AWSRequest("GET", url, headers={"host": self._host})
        with translated("signing the tunnel's URL"):
            credentials = self._aws.session.get_credentials()
            frozen = credentials and credentials.get_frozen_credentials()
            signer = SigV4QueryAuth(frozen, "ec2-instance-connect", self._aws.region, _URL_SECONDS)  # type: ignore[arg-type]
            signer.add_auth(request)
        return str(request.url)

    def open(self, address: str, port: int, timeout: float) -> socket.socket:
        """A socket whose other end is a port of a private address. AwsError may pass with time."""
        log.debug("ec2-instance-connect:OpenTunnel")
        held = ExitStack()
        try:
            opening = connect(
                self.signed_url(address, port),
                ssl=_tls_context() if self._secure else None,
                proxy=True if self._secure else None,
                compression=None,
                open_timeout=timeout,
                close_timeout=1,
                # SSH sends its own keepalives.
                ping_interval=None,
                logger=_quiet,
            )
            websocket = held.enter_context(opening)
        except InvalidStatus as error:
            raise self._refusal(error) from None
        except (OSError, WebSocketException) as error:
            raise AwsError(f"Cannot open a tunnel through {self._id}: {error}.") from None
        ours, theirs = socket.socketpair()
        held.enter_context(theirs)
        threading.Thread(target=_upload, args=(websocket, theirs, held), daemon=True).start()
        threading.Thread(target=_download, args=(websocket, theirs), daemon=True).start()
        return ours

    def _refusal(self, error: InvalidStatus) -> AwsError | UsageError:
        status = error.response.status_code
        body = bytes(error.response.body or b"").decode(errors="replace")
        words = " ".join(printable(body).split())[:300].rstrip(".")
        said = f"{self._id} refused the tunnel (HTTP {status}): {words}."
        if status in (401, 403):
            return UsageError(said, "You need the permission ec2-instance-connect:OpenTunnel.")
        return AwsError(
            said, "An endpoint carries 20 connections at most." if status == 429 else ""
        )


def _tls_context() -> ssl.SSLContext:
    """Trusts what the SDK trusts: Python's own store is empty on some systems."""
    return ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or get_cert_path(True))


def _upload(websocket: ClientConnection, local: socket.socket, held: ExitStack) -> None:
    with held, suppress(OSError, WebSocketException):
        while data := local.recv(_FRAME_BYTES):
            websocket.send(data)


def _download(websocket: ClientConnection, local: socket.socket) -> None:
    with suppress(OSError, WebSocketException):
        while isinstance(data := websocket.recv(), bytes):
            local.sendall(data)
    with suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)
