"""A tunnel to one node on the standard streams, which is what OpenSSH asks of a ProxyCommand."""

import os
import threading
import time
from contextlib import closing, suppress

from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.routes import Door, EiceDoor, SsmDoor
from efalaunch.errors import AwsError, UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import Stream

_PIECE = 1 << 16
_OPEN_TIMEOUT = 30


def relay(aws: Aws, cluster: Cluster, node: Node, route: str, port: int) -> None:
    """Carry bytes both ways until either end closes."""
    # Closed twice: ssh sends its one SIGHUP as it hangs up, which may cut the first closing short.
    with closing(Scope()) as scope, closing(scope):
        door: Door = SsmDoor(aws, port, scope) if route == "ssm" else EiceDoor(aws, cluster, port)
        try:
            host, carrier = door.lead_to(node)
            stream = carrier.open(host, port, _OPEN_TIMEOUT)
        except ConnectError as error:
            kind = UsageError if error.refused else AwsError
            raise kind(f"Cannot reach {node.name}. {error}") from None
        # Whether a quiet peer is dead is for ssh to judge, which can ping it.
        stream.on_quiet = lambda: setattr(stream, "heard", time.monotonic())
        with closing(stream):
            threading.Thread(target=_upload, args=(stream,), daemon=True).start()
            _download(stream)
        if not stream.answered:
            raise AwsError(f"The tunnel to {node.name} closed. {stream.explain()}")


def _upload(stream: Stream) -> None:
    with closing(stream), suppress(OSError):
        while data := os.read(0, _PIECE):
            while data:
                with suppress(TimeoutError):
                    data = data[stream.send(data) :]


def _download(stream: Stream) -> None:
    with suppress(OSError):
        while True:
            with suppress(TimeoutError):
                if not (data := stream.recv(_PIECE)):
                    return
                while data:
                    data = data[os.write(1, data) :]
