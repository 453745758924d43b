"""Find the cluster and the credentials, as kubectl would."""

import logging
import math
import os
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

from efalaunch.errors import CredentialsError, UsageError
from efalaunch.util.paths import expand_path
from efalaunch.util.secrets import hide
from efalaunch.util.text import name_list, read_text

#: Long enough to type a one-time password into a credentials program.
CREDENTIALS_SECONDS = 120
#: Every node's thread sees the same refusal, and one renewal serves them all for this long.
RENEWAL_SECONDS = 10

_LISTS = ("clusters", "contexts", "users")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MAKE_ONE = "Run `aws eks update-kubeconfig --name CLUSTER`, or set KUBECONFIG."
LOG_IN = "Log in again, such as with `aws sso login`, and try `kubectl get nodes`."


class Kubeconfig:
    """One context's server, credentials and default namespace."""

    def __init__(self, context: str | None) -> None:
        self.configuration: Any = Configuration()
        # The client's default is localhost, which would then be sent the token.
        self.configuration.host = ""
        self._lock = threading.Lock()
        self._hidden: set[str] = set()
        self._renewed = -math.inf
        named = os.environ.get("KUBECONFIG")
        paths = [expand_path(p) for p in (named or "~/.kube/config").split(os.pathsep) if p]
        present = [path for path in paths if path.exists()]
        if not (present or named or context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
            self._load: Callable[[], object] = lambda: load_incluster_config(self.configuration)
            _obtain(self._load)
            self.context, self.namespace = None, read_text(_OWN_NAMESPACE, "namespace").strip()
            return
        if not present:
            raise UsageError(f"There is no kubeconfig at {name_list(map(str, paths))}.", _MAKE_ONE)
        loader = _loader(present, context)
        self.context = str(loader.current_context["name"])
        self.namespace = str(loader.current_context["context"].get("namespace") or "default")
        self._load = lambda: loader.load_and_set(self.configuration)
        _obtain(self._load)
        if not self.configuration.host:
            raise UsageError(f"The context {self.context!r} has no server.", _MAKE_ONE)

    def headers(self) -> dict[str, str]:
        """What authenticates a request. EKS's tokens last 15 minutes, and are renewed here."""
        # Without the lock, every node's thread would run the credentials program.
        with self._lock:
            settings = _obtain(self.configuration.auth_settings).values()
            headers = {each["key"]: each["value"] for each in settings if each["value"]}
            for value in set(headers.values()) - self._hidden:
                self._hidden.add(value)
                hide(value.rpartition(" ")[2])
        return headers

    def renew(self) -> None:
        """Load the credentials again. A token ends early if the AWS session that signed it does."""
        with self._lock:
            if time.monotonic() > self._renewed + RENEWAL_SECONDS:
                try:
                    _obtain(self._load)
                finally:
                    self._renewed = time.monotonic()

    def tls_context(self) -> ssl.SSLContext:
        """One that holds the cluster's authority, and the user's certificate if there is one."""
        settings = self.configuration
        try:
            context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
            if settings.cert_file:
                context.load_cert_chain(settings.cert_file, settings.key_file)
        except OSError as error:
            message = f"The kubeconfig's certificates are not usable: {error}."
            raise UsageError(message, _MAKE_ONE) from None
        # From Python 3.13 the default refuses EKS authorities that have no key identifier.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not settings.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _loader(paths: list[Path], context: str | None) -> Any:
    """The first file to set something wins.

    The client's own merging takes the last file's current context, which can be another cluster
    than kubectl's, and quotes whole entries, tokens and all, in its errors.
    """
    merged: dict[str, dict[str, Any]] = {key: {} for key in _LISTS}
    for path in paths:
        try:
            document = yaml.safe_load(read_text(path, "kubeconfig")) or {}
            context = context or document.get("current-context")
            for key in _LISTS:
                for entry in document.get(key) or ():
                    merged[key].setdefault(entry["name"], ConfigNode(str(path), entry, str(path)))
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f", at line {mark.line + 1}" if mark else ""
            raise UsageError(f"{path} is not a valid kubeconfig{where}.", _MAKE_ONE) from None
    if context not in merged["contexts"]:
        known = name_list(map(str, merged["contexts"]), 8)
        raise UsageError(
            f"The kubeconfig has no context {context!r}."
            if context
            else "The kubeconfig has no current context.",
            f"Give --context one of: {known}." if known else _MAKE_ONE,
        )
    lists = {key: list(entries.values()) for key, entries in merged.items()}
    try:
        return KubeConfigLoader(ConfigNode("kubeconfig", lists), context, config_base_path=None)
    except (ConfigException, AttributeError, TypeError) as error:
        raise UsageError(f"The context {context!r} is not usable: {error}.", _MAKE_ONE) from None


def _obtain(work: Callable[[], Any]) -> Any:
    """Do what may run a credentials program.

    The client gives that program no deadline. When it fails, the client only logs that, and goes
    on as nobody or with the old token.
    """
    done: Future[Any] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    log, thread = BufferingHandler(100), threading.Thread(target=run, daemon=True)
    log.addFilter(lambda record: record.thread == thread.ident and record.levelno >= logging.ERROR)
    logging.getLogger().addHandler(log)
    try:
        thread.start()
        result = done.result(CREDENTIALS_SECONDS)
    except TimeoutError:
        message = f"The kubeconfig's credentials program gave nothing in {CREDENTIALS_SECONDS} s."
        raise CredentialsError(message, LOG_IN) from None
    except (ConfigException, OSError, ValueError, TypeError) as error:
        raise UsageError(f"The kubeconfig is not usable: {error}.", _MAKE_ONE) from None
    finally:
        logging.getLogger().removeHandler(log)
    for record in log.buffer:
        # On a terminal the program has spoken for itself, and the client trips over its silence.
        said = record.getMessage()
        said = "see its message above" if said.startswith("'NoneType'") else " ".join(said.split())
        message = f"The kubeconfig's credentials program failed: {said[:600].rstrip('.')}."
        raise CredentialsError(message, LOG_IN)
    return result
