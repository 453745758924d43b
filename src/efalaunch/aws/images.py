"""Finding the Deep Learning AMI that an id, a flavour or a name pattern means."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import jmespath

from efalaunch.aws.calls import filters
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.util.text import natural_key

#: As SSM paths and image names spell them, in order of preference.
_SYSTEMS = {
    "ubuntu-24.04": "Ubuntu 24.04",
    "ubuntu-26.04": "Ubuntu 26.04",
    "ubuntu-22.04": "Ubuntu 22.04",
    "amazon-linux-2023": "Amazon Linux 2023",
}
_FLAVOUR = re.compile(
    r"(?:base|(?P<torch>pytorch)-?(?P<version>\d\.\d{1,2})?)?-?"
    r"(?:(?P<ubuntu>ubuntu)-?(?P<release>\d\d\.04)?|(?P<amazon>al-?2023|amazon-?linux(?:-?2023)?))?"
)
_LOGIN_USERS = (
    ("ubuntu", "ubuntu"),
    (r"amazon ?linux|amzn|al2|rhel|red hat|suse", "ec2-user"),
    ("rocky", "rocky"),
    ("debian", "admin"),
)
_HOW = (
    "Give --ami an image id, a flavour such as base, pytorch or pytorch-2.8-ubuntu-24.04, "
    "or a pattern for the name of one of Amazon's images."
)


@dataclass(frozen=True)
class Image:
    """An image, with what launching it needs to know."""

    id: str
    name: str
    architecture: str
    state: str
    created: str
    deprecated_at: datetime | None
    root_device: str
    #: None unless the root is an EBS volume.
    root_gib: int | None
    #: Other EBS volumes that the image brings: size by device.
    other_volumes: Mapping[str, int]
    login_user: str
    #: Whether the name and description gave no sign of the login user.
    login_guessed: bool
    owner_id: str
    amazon: bool
    public: bool

    @property
    def has_pytorch(self) -> bool:
        """Whether its name says that it comes with PyTorch."""
        return "pytorch" in self.name.lower()


@dataclass(frozen=True)
class Flavour:
    """A line of DLAMIs."""

    pytorch: bool
    version: str | None
    systems: tuple[str, ...]

    def parameter(self, architecture: str, system: str) -> str:
        """The SSM parameter that holds its latest id."""
        line = "base-oss-nvidia-driver-gpu"
        if self.pytorch:
            line = f"oss-nvidia-driver-gpu-pytorch-{self.version}"
        return f"/aws/service/deeplearning/ami/{architecture}/{line}-{system}/latest/ami-id"

    def patterns(self, architecture: str, system: str) -> list[str]:
        """Its images' names."""
        arm = architecture == "arm64"
        ending = f"({_SYSTEMS.get(system) or system.replace('ubuntu-', 'Ubuntu ')}) ????????"
        if not self.pytorch:
            return [f"Deep Learning {'ARM64 ' * arm}Base OSS Nvidia Driver GPU AMI {ending}"]
        line = "ARM64 AMI OSS Nvidia Driver" if arm else "OSS Nvidia Driver AMI"
        # Older releases carry a patch number in their names.
        versions = [self.version, f"{self.version}.?"] if self.version else ["*"]
        return [f"Deep Learning {line} GPU PyTorch {version} {ending}" for version in versions]


def parse_flavour(text: str) -> Flavour | None:
    """'base', 'pytorch-2.8', 'al2023', 'base-ubuntu-22.04' and the like; None for anything else."""
    match = _FLAVOUR.fullmatch(re.sub(r"[\s_:/,]+", "-", text.strip().lower()))
    if not match:
        return None
    systems = tuple(_SYSTEMS)
    if match["release"]:
        systems = (f"ubuntu-{match['release']}",)
    elif match["ubuntu"] or match["amazon"]:
        systems = tuple(s for s in _SYSTEMS if s.startswith("ubuntu") == bool(match["ubuntu"]))
    return Flavour(bool(match["torch"]), match["version"], systems)


def parse_image(item: Mapping[str, Any]) -> Image:
    """Read one entry of DescribeImages."""
    root = item.get("RootDeviceName", "")
    sizes = {
        mapping["DeviceName"]: mapping["Ebs"].get("VolumeSize", 0)
        for mapping in item.get("BlockDeviceMappings", ())
        if "Ebs" in mapping
    }
    words = f"{item.get('Name', '')} {item.get('Description', '')}".lower()
    user = next((user for pattern, user in _LOGIN_USERS if re.search(pattern, words)), None)
    deprecation = item.get("DeprecationTime")
    return Image(
        id=item["ImageId"],
        name=item.get("Name", ""),
        architecture=item.get("Architecture", ""),
        state=item.get("State", "available"),
        created=item.get("CreationDate", ""),
        deprecated_at=datetime.fromisoformat(deprecation) if deprecation else None,
        root_device=root,
        root_gib=sizes.pop(root, None),
        other_volumes=sizes,
        # An image made from a DLAMI keeps its root device's name, which differs by system.
        login_user=user or ("ec2-user" if root == "/dev/xvda" else "ubuntu"),
        login_guessed=user is None,
        owner_id=item.get("OwnerId", ""),
        amazon=item.get("ImageOwnerAlias") == "amazon",
        public=bool(item.get("Public")),
    )


def resolve_image(aws: Aws, wanted: str | None, architecture: str) -> Image:
    """The image to launch. Only an id can name one that is not Amazon's."""
    text = (wanted or "").strip() or "base"
    if len(text) > 255 or not text.isprintable():
        raise UsageError(f"{text[:40]!r} cannot name an image.", _HOW)
    if text.lower().startswith("ami-"):
        image = image_by_id(aws, text.lower())
    elif flavour := parse_flavour(text):
        image = _from_ssm(aws, flavour, architecture) or _by_flavour(aws, flavour, architecture)
    else:
        images = _by_name(aws, [text])
        # One of the wrong architecture is kept for preflight, which says what is wrong with it.
        image = min(images, key=lambda found: found.architecture != architecture, default=None)
    if image is None:
        raise UsageError(f"No {architecture} image in {aws.region} matches {text!r}.", _HOW)
    return image


def image_by_id(aws: Aws, image_id: str, **only: Any) -> Image | None:
    """An image that the account may use, deprecated or not."""
    try:
        with translated("describing the image"):
            items = aws.ec2.describe_images(ImageIds=[image_id], IncludeDeprecated=True, **only)
    except UsageError as error:
        if error_code(error).startswith("InvalidAMIID"):
            return None
        raise
    return next(map(parse_image, items["Images"]), None)


def _from_ssm(aws: Aws, flavour: Flavour, architecture: str) -> Image | None:
    if flavour.pytorch and not flavour.version:
        return None
    names = [flavour.parameter(architecture, system) for system in flavour.systems]
    try:
        with translated("reading the image's parameter"):
            found = aws.ssm.get_parameters(Names=names)["Parameters"]
    except EfalaunchError:
        return None  # The search by name needs neither SSM's permission nor its endpoint.
    for parameter in sorted(found, key=lambda parameter: names.index(parameter["Name"])):
        image = image_by_id(aws, parameter["Value"], Owners=["amazon"])
        if image and image.state == "available":
            return image
    return None


def _by_flavour(aws: Aws, flavour: Flavour, architecture: str) -> Image | None:
    patterns = [p for system in flavour.systems for p in flavour.patterns(architecture, system)]

    def rank(image: Image) -> tuple[object, ...]:
        version = re.search(r"PyTorch (\d+\.\d+)", image.name)
        return (
            natural_key(version[1] if version else ""),
            [f"({name})" in image.name for name in _SYSTEMS.values()],
        )

    # Of equals, max() takes the first, which is the newest.
    return max(_by_name(aws, patterns), key=rank, default=None)


def _by_name(aws: Aws, patterns: list[str]) -> list[Image]:
    """Amazon's images with such a name, newest first. Without the owner, anyone's would match."""
    with translated("searching for the image"):
        pages = aws.ec2.get_paginator("describe_images").paginate(
            Owners=["amazon"],
            IncludeDeprecated=True,
            Filters=filters({"name": patterns, "state": "available"}),
        )
        items = [item for page in pages for item in page["Images"]]
    newest_first = jmespath.search("reverse(sort_by([?CreationDate], &CreationDate))", items)
    return [parse_image(item) for item in newest_first]
