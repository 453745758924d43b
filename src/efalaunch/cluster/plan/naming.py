"""Names and tags: those that people give, and those that we derive."""

import re
import secrets
from collections.abc import Iterable

from efalaunch.errors import UsageError
from efalaunch.model import tags
from efalaunch.model.options import require

#: EC2 allows 50 on a resource, and we keep room for our own, a later release's included.
MAX_USER_TAGS = 35


def check_name(name: str) -> str:
    """A name that is safe in filters, file names and shell commands."""
    require(
        re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name),
        f"{name[:70]!r} cannot be a cluster's name.",
        "Use up to 63 letters, digits, dots, hyphens and underscores, the first a letter or digit.",
    )
    return name


def new_identity(name: str | None, instance_type: str) -> tuple[str, str]:
    """A launch's name and id. The id is random, since it seeds the client tokens."""
    cluster_id = secrets.token_hex(8)
    if name is None:
        family = re.sub(r"[^a-z0-9-]", "", instance_type.lower().partition(".")[0])[:20]
        return f"{family}-{cluster_id[:6]}", cluster_id
    return check_name(name), cluster_id


def key_pair_name(name: str) -> str:
    """It holds no id: EC2 keeps these names unique in a region, which makes this one a lock."""
    return f"efalaunch-{name}"


def group_name(cluster_id: str) -> str:
    """The name of the cluster's own security group."""
    return f"efalaunch-ssh-{cluster_id}"


def node_name(number: int) -> str:
    """'node-0'."""
    return f"node-{number}"


def node_number(name: str) -> int:
    """The number in a name of ours."""
    return int(name.split("-")[1])


def parse_tags(settings: Iterable[str]) -> dict[str, str]:
    """The user's KEY=VALUE tags. The last value for a key wins."""
    parsed = {}
    for setting in settings:
        key, equals, value = (piece.strip() for piece in setting.partition("="))
        shown = f"--tag {key[:40]!r}"
        if not key or not equals:
            raise UsageError(f"{shown} is not KEY=VALUE.", "Write it like --tag team=research.")
        require(
            not key.lower().startswith(("aws:", tags.PREFIX)),
            f"{shown} has a reserved prefix.",
            f"Keys cannot start with aws: or {tags.PREFIX}",
        )
        require(
            len(key) <= 128 and len(value) <= 256 and (key + value).isprintable(),
            f"{shown} is not a tag that EC2 takes.",
            "Keep keys to 128 printable characters, and values to 256.",
        )
        parsed[key] = value
    require(
        len(parsed) <= MAX_USER_TAGS,
        f"{len(parsed)} tags are too many: EC2 allows 50, and efalaunch needs some.",
        f"Give up to {MAX_USER_TAGS}.",
    )
    return parsed
