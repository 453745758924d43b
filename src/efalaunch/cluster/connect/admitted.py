"""Who can log in to a running cluster now, which may not be whom its launch admitted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from efalaunch.cluster.connect.keys import holds_private_key
from efalaunch.model.remote import Shell, run_repeatable
from efalaunch.util.parallel import fan_out

_SCRIPT = '# read the admitted keys\ncat "$HOME/.ssh/authorized_keys"\n'
_NODE_KEY = '# read the node key\ncat "$HOME/.ssh/efalaunch/id_ed25519"\n'
_TIMEOUT = 60
_ASKED = 3


def admitted_keys(shell: Shell, names: Sequence[str]) -> list[str] | None:
    """The lines of authorized_keys on the first few of these nodes. None if none answers."""
    for start in range(0, min(len(names), 2 * _ASKED), _ASKED):
        asked = names[start : start + _ASKED]
        answers = fan_out(lambda name: run_repeatable(shell, name, _SCRIPT, _TIMEOUT), asked)
        if keys := common_keys(outcome.stdout for outcome in answers.values() if outcome.ok):
            return keys
    return None


def node_key(shell: Shell, names: Sequence[str]) -> Ed25519PrivateKey | None:
    """The key with which the nodes log in to each other, from the first few that may have it."""
    for name in names[: 2 * _ASKED]:
        text = run_repeatable(shell, name, _NODE_KEY, _TIMEOUT).stdout
        with suppress(ValueError, TypeError, UnsupportedAlgorithm):
            if isinstance(key := load_ssh_private_key(text.encode(), None), Ed25519PrivateKey):
                return key
    return None


def common_keys(files: Iterable[str]) -> list[str]:
    """The lines that most of the files have. A key on one node was meant for that node alone."""
    listed = [dict.fromkeys(line.strip() for line in text.split("\n")) for text in files]
    votes = Counter(line for lines in listed for line in lines)
    return [
        line
        for line, number in votes.items()
        if 2 * number > len(listed) and " AAAA" in line.replace("\t", " ")
        if not (line.startswith("#") or holds_private_key(line) or "\0" in line)
    ]
