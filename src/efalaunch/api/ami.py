"""`ami`: the image that a launch would use."""

from dataclasses import asdict, dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.aws.images import resolve_image
from efalaunch.aws.instance_types import describe_type
from efalaunch.model.options import AwsOptions
from efalaunch.model.progress import Progress


@dataclass(frozen=True)
class Ami:
    """A machine image."""

    id: str
    name: str
    architecture: str
    #: As EC2 gives it, in ISO 8601.
    created: str
    deprecated: bool
    login_user: str
    root_device: str
    root_gib: int | None

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return asdict(self)


def ami(
    ami: str | None = None,
    *,
    type: str | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Ami:
    """Find the image of this id, flavour or name pattern; by default the latest Base DLAMI.

    It suits the instance `type`, or without one any x86_64 type.
    """
    account, progress = open_account(aws), progress or Progress()
    architecture = "x86_64" if type is None else describe_type(account, type).architecture
    image = resolve_image(account, ami, architecture)
    deprecated = image.deprecated_at is not None and image.deprecated_at <= account.clock.now()
    if deprecated:
        progress.warn(f"{image.id} has been deprecated since {image.deprecated_at:%Y-%m-%d}.")
    if type is not None and image.architecture != architecture:
        progress.warn(f"{image.id} is {image.architecture}, and {type} is {architecture}.")
    return Ami(
        id=image.id,
        name=image.name,
        architecture=image.architecture,
        created=image.created,
        deprecated=deprecated,
        login_user=image.login_user,
        root_device=image.root_device,
        root_gib=image.root_gib,
    )
