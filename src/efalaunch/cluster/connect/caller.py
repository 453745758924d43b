"""The address from which the user's SSH will come."""

import http.client
import ipaddress
import os
import urllib.request

from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions

LOOKUP_VARIABLE = "EFALAUNCH_ADDRESS_URL"
#: AWS's own service. It has no IPv6 address, so it sees the IPv4 one that an Elastic IP will.
DEFAULT_LOOKUP_URL = "https://checkip.amazonaws.com/"

_TIMEOUT = 10
_REMEDY = "Give your public IPv4 address, like --ssh-cidr 203.0.113.7/32."


def caller_cidr(access: AccessOptions) -> str:
    """The range to admit to SSH: --ssh-cidr, or else this machine's public address alone."""
    if access.ssh_cidr is None:
        return f"{_look_up(os.environ.get(LOOKUP_VARIABLE) or DEFAULT_LOOKUP_URL)}/32"
    try:
        return str(ipaddress.IPv4Network(access.ssh_cidr.strip(), strict=False))
    except ValueError:
        raise UsageError(
            f"--ssh-cidr {access.ssh_cidr[:60]!r} is not an IPv4 address or range.", _REMEDY
        ) from None


def _look_up(url: str) -> ipaddress.IPv4Address:
    # SSH does not go through a web proxy, so a proxy's address would be the wrong one.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=_TIMEOUT) as answer:
            return ipaddress.IPv4Address(answer.read(64).decode().strip())
    except (OSError, http.client.HTTPException) as error:
        reason = str(getattr(error, "reason", error))
    except ValueError:
        reason = "it gave no IPv4 address"
    raise UsageError(f"Cannot learn your address from {url}: {reason}.", _REMEDY)
