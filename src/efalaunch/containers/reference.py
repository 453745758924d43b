"""What --container names: an image in a registry, or an image file on the nodes."""

import re
from dataclasses import dataclass

from efalaunch.errors import UsageError

MAX_LENGTH = 1000

_NAME = re.compile(
    r"(?:(?P<registry>localhost(?::\d{1,5})?|[a-zA-Z0-9][a-zA-Z0-9-]*[.:][a-zA-Z0-9.:-]+)[/#])?"
    r"(?P<rest>[a-z0-9][a-z0-9._/-]*(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?)",
    re.ASCII,
)
_ECR = re.compile(
    r"\d{12}\.dkr[.-]ecr(?:-fips)?\.([a-z0-9-]+)\.(?:amazonaws\.com(?:\.cn)?|on\.aws)"
)
#: Only registry-1.docker.io serves images, and it is every runtime's default.
_DOCKER_HUB = ("", "docker.io", "index.docker.io")
_FILES = (".sif", ".sqsh")
_FORMS = "Give REGISTRY/NAME:TAG, or the absolute path on the nodes of a .sif or .sqsh file."


@dataclass(frozen=True)
class Reference:
    """For a file, `name` is its path."""

    name: str
    registry: str = ""

    def __str__(self) -> str:
        return f"{self.registry}/{self.name}" if self.registry else self.name

    @property
    def is_file(self) -> bool:
        """Whether it is on the nodes already."""
        return self.name.startswith("/")

    @property
    def ecr_region(self) -> str | None:
        """Where a private ECR registry is."""
        found = _ECR.fullmatch(self.registry)
        return found[1] if found else None

    @property
    def for_enroot(self) -> str:
        """As every release of enroot reads it. Before 4.0, an @ always ends a user's name."""
        if self.is_file:
            return self.name
        name = re.sub(r"(:[^@]*)?@", ":", self.name)
        return name if self.registry in _DOCKER_HUB else f"{self.registry}#{name}"


def parse_reference(text: str) -> Reference:
    """Takes Docker's, Apptainer's and Pyxis's spellings. An error never repeats a password."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--container is over {MAX_LENGTH:,} characters long.", _FORMS)
    given = text.strip().removeprefix("docker://")
    if given.startswith("/") and given.endswith(_FILES) and given.isprintable():
        return Reference(given)
    if "@" in given.replace("@sha256:", ""):
        raise UsageError(
            "--container cannot hold a user or a password, and a digest is written @sha256:HEX.",
            "Log in on the nodes beforehand. ECR needs no login: the nodes' role is used.",
        )
    found = _NAME.fullmatch(given)
    if not found or given.endswith(_FILES):
        raise UsageError(f"--container {given[:100]!r} is not an image's name.", _FORMS)
    return Reference(found["rest"], found["registry"] or "")
