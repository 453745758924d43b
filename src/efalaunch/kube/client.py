"""Requests to the API server, with its refusals turned into our errors."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import urllib3
from kubernetes.client import ApiClient
from kubernetes.client.exceptions import ApiException

from efalaunch.errors import AwsError, CredentialsError, EfalaunchError, UsageError
from efalaunch.kube.kubeconfig import LOG_IN, Kubeconfig

#: An object as the API server sends it.
Object = dict[str, Any]

CONNECT_SECONDS = 15
#: The API server itself gives up on a request after a minute.
ANSWER_SECONDS = 75
#: Requests in flight at once.
WIDTH = 16
ATTEMPTS = 4
TRANSIENT = (429, 500, 502, 503, 504)

_CHECK_ROUTE = "Check that `kubectl get nodes` works from here: a private endpoint needs its VPC."
_REMEDIES = {
    400: "Check --selector and --namespace.",
    404: "Check --namespace.",
    422: "If a limit is in the way, give --namespace one without a LimitRange.",
}
#: By a phrase of the API server's, what to do about a 403.
_FORBIDDEN = {
    "violates PodSecurity": "EFA needs the capability IPC_LOCK, which only the privileged level "
    "admits. Give --namespace one that is labelled pod-security.kubernetes.io/enforce=privileged.",
    "quota": "Give --namespace one whose quota has room, or test fewer nodes with --selector.",
    "cannot ": "Ask for the role in examples/kubernetes-role.yaml, or give its --namespace.",
}


class Client:
    """Any thread may call any method."""

    def __init__(self, config: Kubeconfig) -> None:
        self.config, self.server = config, str(config.configuration.host)
        config.configuration.connection_pool_maxsize = WIDTH
        config.configuration.retries = False
        self._api: Any = ApiClient(config.configuration)
        self.tls = config.tls_context()
        # The client has no setting for a context, and urllib3's own is as strict as Python's.
        self._api.rest_client.pool_manager.connection_pool_kw.update(
            ssl_context=self.tls, ca_certs=None, cert_file=None, key_file=None
        )

    def items(self, path: str, **query: str) -> list[Object]:
        """A whole list in one request, however long it is."""
        return list(self._document("GET", path, query).get("items") or ())

    def create(self, path: str, body: Object) -> None:
        """Safe to repeat, where the name is this run's alone."""
        self._document("POST", path, {}, body, harmless=409)

    def delete_all(self, path: str, **query: str) -> None:
        """Delete whatever the selectors match."""
        self._document("DELETE", path, query)

    def watch(self, path: str, seconds: int, **query: str) -> Iterator[tuple[str, Object]]:
        """Every match as it is now, and then each change, for at most this long."""
        query |= {"watch": "true", "timeoutSeconds": str(seconds)}
        response = self._request("GET", path, query, None, 0, seconds + CONNECT_SECONDS)
        try:
            # A watch may break off at any point, and the caller then starts another.
            with suppress(urllib3.exceptions.HTTPError, ValueError):
                for event in map(json.loads, response):
                    if event["type"] in ("ADDED", "MODIFIED", "DELETED"):
                        yield event["type"], event["object"]
        finally:
            response.close()

    def close(self) -> None:
        """Drop the connections."""
        self._api.close()

    def _document(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Object | None = None,
        harmless: int = 0,
    ) -> Object:
        response = self._request(method, path, query, body, harmless)
        try:
            return dict(json.loads(response.data))
        except (urllib3.exceptions.HTTPError, ValueError, TypeError):
            message = f"The answer from {self.server} was cut off, or is not Kubernetes's."
            raise AwsError(message, _CHECK_ROUTE) from None

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Object | None,
        harmless: int,
        seconds: float = ANSWER_SECONDS,
    ) -> Any:
        url = f"{self.server}{path}?{urlencode(query)}"
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if "watch" not in query:
            headers["Accept-Encoding"] = "gzip"
        renewed = False
        for attempt in range(ATTEMPTS):
            pause = 0.25 * 2**attempt
            try:
                response = self._api.call_api(
                    method,
                    url,
                    header_params=headers | self.config.headers(),
                    body=body,
                    _request_timeout=(CONNECT_SECONDS, seconds),
                ).response
                if response.status < 300 or response.status == harmless:
                    return response
                error = refusal(response.status, response.data)
            except (urllib3.exceptions.HTTPError, ApiException, OSError) as trouble:
                cause = getattr(trouble, "reason", None) or trouble.__cause__ or trouble
                said = " ".join(str(cause).split()).rstrip(".")
                error = AwsError(f"{self.server} could not be reached: {said}.", _CHECK_ROUTE)
            else:
                if response.status == 401 and not renewed:
                    renewed = True
                    self.config.renew()
                elif response.status not in TRANSIENT:
                    break
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(int(asked), 10)
            if attempt < ATTEMPTS - 1:
                time.sleep(pause)
        raise error


def words_of(status: int, body: bytes | None) -> str:
    """What the API server said, on one line."""
    text = (body or b"").decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["message"])
    return " ".join(text.split())[:1000].rstrip(".") or f"HTTP {status}"


def refusal(status: int, body: bytes | None) -> EfalaunchError:
    """The error for an answer other than success."""
    said = words_of(status, body)
    if status == 401:
        return CredentialsError(f"Kubernetes does not take the credentials: {said}.", LOG_IN)
    if status in TRANSIENT:
        return AwsError(f"Kubernetes could not answer: {said}.", "Try again.")
    remedy = _REMEDIES.get(status)
    if status == 403:
        remedy = next((text for phrase, text in _FORBIDDEN.items() if phrase in said), None)
    return UsageError(f"Kubernetes refused: {said}.", remedy or "Ask the cluster's administrator.")
