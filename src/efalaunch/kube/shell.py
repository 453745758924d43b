"""Run scripts in pods, through the API server's exec.

The client's own `stream` changes its ApiClient while it runs, so threads cannot share it, and it
connects with no deadline. This speaks the same protocol, over the same library.
"""

import json
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

import websocket
from kubernetes.client.rest import should_bypass_proxies

from efalaunch.errors import EfalaunchError
from efalaunch.kube.client import TRANSIENT, WIDTH, Client, refusal, words_of
from efalaunch.kube.manifest import CONTAINER, TOOLS
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Trouble

START_SECONDS = 45
#: Tries at starting a shell. Their pauses add up to 15 s.
ATTEMPTS = 6
#: Load balancers drop a connection that is silent for a few minutes.
PING_SECONDS = 30
MAX_ERROR_BYTES = 64 << 10

_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]
_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([number]) for number in range(4))
_PIECE_BYTES = 16 << 10
_BROKEN = (websocket.WebSocketException, OSError)
#: The API server's words for a kubelet that does not answer. It also dials webhooks and etcd.
_NODE_SILENT = re.compile("(error dialing backend|error sending request).*dial tcp")

# The shell says that it is there before it gets the script, so a failure until then can be tried
# again. Before version 5 the protocol cannot end standard input, hence the count of bytes.
_END = "\n#end"
_RECEIVE = """\
printf +; script=$(head -c "$1"); PATH=$PATH:$2; set --
case $script in *'#end') eval "$script" < /dev/null ;; *) exit 125 ;; esac"""


class _NotStartedError(Exception):
    def __init__(self, said: str, *, again: bool) -> None:
        super().__init__(said)
        self.again = again


class PodShell:
    """A `Shell` on the pods of `names`, by node."""

    def __init__(self, client: Client, pods_path: str, names: Mapping[str, str]) -> None:
        self._client, self._path, self._names = client, pods_path, names
        self._options = _connection_options(client)
        self._starting = threading.Semaphore(2 * WIDTH)
        self._open: set[websocket.WebSocket] = set()
        self._closed = threading.Event()

    def check_permission(self, pod: str) -> None:
        """Raise if exec is denied. Asked of a pod that does not exist yet, it runs nothing."""
        try:
            self._connect(pod, ["true"]).close()
        except websocket.WebSocketBadStatusException as error:
            if error.status_code in (401, 403):
                raise refusal(error.status_code, error.resp_body) from None
        except _BROKEN:
            return

    def run(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object] | None = None,
        limit: int = MAX_OUTPUT_BYTES,
    ) -> Outcome:
        """See `Shell.run`."""
        data, said = (script + _END).encode(), "the run has ended"
        for attempt in range(ATTEMPTS):
            if self._closed.wait(attempt and 0.25 * 2**attempt):
                break
            try:
                with self._starting:
                    link = self._start(self._names[node], len(data))
            except _NotStartedError as error:
                said = str(error)
                if error.again:
                    continue
                break
            self._open.add(link)
            try:
                return _exchange(link, data, timeout, sink, limit)
            finally:
                self._open.discard(link)
                _drop(link)
        # A pod that was deleted, or an API server that is away, says nothing against the node.
        cut_off = not _NODE_SILENT.search(said)
        said = re.sub(r'\?command=[^"]*', "", said)
        return Outcome(None, trouble="unreachable", detail=said, cut_off=cut_off)

    def close(self) -> None:
        """See `Shell.close`."""
        self._closed.set()
        for link in self._open.copy():
            if stream := link.sock:
                with suppress(OSError):
                    socket.socket.shutdown(stream, socket.SHUT_RDWR)

    def _connect(self, pod: str, argv: list[str]) -> websocket.WebSocket:
        query = [("container", CONTAINER), *(("command", word) for word in argv)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        server = self._client.server.replace("http", "ws", 1)
        return websocket.create_connection(
            f"{server}{self._path}/{pod}/exec?{urlencode(query)}",
            timeout=START_SECONDS,
            header=self._client.config.headers(),
            subprotocols=_PROTOCOLS,
            redirect_limit=0,
            **self._options,
        )

    def _start(self, pod: str, size: int) -> websocket.WebSocket:
        """A connection to a shell that waits for a script of this size."""
        try:
            link = self._connect(pod, ["sh", "-c", _RECEIVE, "sh", str(size), TOOLS])
        except websocket.WebSocketBadStatusException as error:
            said = words_of(error.status_code, error.resp_body)
            if error.status_code == 401:
                try:
                    self._client.config.renew()
                except EfalaunchError as failure:
                    raise _NotStartedError(failure.message, again=False) from None
            raise _NotStartedError(said, again=error.status_code in (401, *TRANSIENT)) from None
        except EfalaunchError as error:
            raise _NotStartedError(error.message, again=False) from None
        except _BROKEN as error:
            said = f"the API server did not connect to its pod ({error})"
            raise _NotStartedError(said, again=not _timed_out(error)) from None
        said, again, deadline = "its pod's shell did not start", True, _after(START_SECONDS)
        try:
            while message := _receive(link, deadline):
                if message[0] == _STDOUT and message[1] == b"+":
                    return link
                said = _ending(message[1])[1] if message[0] == _STATUS else said
        except _BROKEN as error:
            again = not _timed_out(error)
        _drop(link)
        raise _NotStartedError(said, again=again)


def _connection_options(client: Client) -> dict[str, Any]:
    """The kubeconfig's certificates and proxy, as the WebSocket library takes them."""
    configuration = client.config.configuration
    tls: dict[str, Any] = {"context": client.tls}
    if configuration.tls_server_name:
        tls["server_hostname"] = configuration.tls_server_name
    host, exempt = configuration.host, configuration.no_proxy or ""
    if not configuration.proxy or should_bypass_proxies(host, exempt):
        return {"sslopt": tls, "http_no_proxy": ["*"]}
    proxy = urlsplit(configuration.proxy)
    return {
        "sslopt": tls,
        "proxy_type": proxy.scheme if proxy.scheme.startswith("socks") else "http",
        "http_proxy_host": proxy.hostname,
        "http_proxy_port": proxy.port or 80,
        "http_proxy_auth": (proxy.username, proxy.password) if proxy.username else None,
    }


def _drop(link: websocket.WebSocket) -> None:
    """Its `close` would wait for the other side's."""
    if link.sock:
        link.sock.close()


def _after(seconds: float) -> float:
    return time.monotonic() + seconds


def _timed_out(error: Exception) -> bool:
    return isinstance(error, TimeoutError | websocket.WebSocketTimeoutException)


def _receive(link: websocket.WebSocket, deadline: float) -> tuple[bytes, bytes] | None:
    """The next message with something in it, as its channel and its data; None at the end."""
    while (left := deadline - time.monotonic()) > 0:
        link.settimeout(min(left, PING_SECONDS))
        try:
            opcode, data = link.recv_data(control_frame=True)
        except websocket.WebSocketTimeoutException:
            link.ping()
            continue
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            return None
        if opcode == websocket.ABNF.OPCODE_BINARY and data[1:]:
            return bytes(data[:1]), bytes(data[1:])
    raise websocket.WebSocketTimeoutException


def _ending(status: bytes) -> tuple[int | None, str]:
    """The exit code in exec's last message, or else what that says."""
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(status)
        if document["status"] == "Success":
            return 0, "its pod's shell ended at once"
        for cause in document["details"]["causes"]:
            if cause.get("reason") == "ExitCode":
                return int(cause["message"]), words_of(500, status)
    return None, words_of(500, status)


def _exchange(
    link: websocket.WebSocket,
    script: bytes,
    timeout: float,
    sink: Callable[[bytes], object] | None,
    limit: int,
) -> Outcome:
    stdout, stderr, size, deadline = bytearray(), bytearray(), 0, _after(timeout)

    def outcome(code: int | None, trouble: Trouble | None = None, detail: str = "") -> Outcome:
        texts = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return Outcome(code, *texts, trouble=trouble, detail=detail)

    with suppress(*_BROKEN):
        link.settimeout(START_SECONDS)
        for start in range(0, len(script), _PIECE_BYTES):
            link.send_binary(_STDIN + script[start : start + _PIECE_BYTES])
    while True:
        try:
            message = _receive(link, deadline)
        except _BROKEN as error:
            if _timed_out(error) and time.monotonic() >= deadline:
                return outcome(None, "timeout", f"it did not finish in {timeout:g} s")
            message = None
        if message is None:
            return outcome(None, "dropped", "the connection to its pod broke")
        channel, data = message
        if channel == _STATUS:
            code, said = _ending(data)
            return outcome(None, "dropped", said) if code is None else outcome(code)
        if (size := size + len(data)) > limit:
            return outcome(None, "overflow", f"it printed over {limit:,} bytes")
        if channel == _STDOUT:
            (sink or stdout.extend)(data)
        elif channel == _STDERR:
            stderr[:] = (stderr + data)[-MAX_ERROR_BYTES:]
