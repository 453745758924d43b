"""Deep Learning AMIs, their public SSM parameters, and a stranger's look-alike."""

import hashlib
from collections.abc import Iterator
from datetime import datetime, timedelta

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2.resources import create, filtered, filters_for, get, paged, select
from efalaunch.sim.account.state import ACCOUNT_ID, Region, now
from efalaunch.sim.account.wire import Json

AMAZON = "898082745236"
STRANGER = "666666666666"
_SYSTEMS = ("Ubuntu 22.04", "Ubuntu 24.04", "Amazon Linux 2023")
_DATES = ("20260818", "20261020", "20261208")
#: Not every pairing exists, and 2.10 sorts before 2.9 as text.
_PYTORCH = {
    "2.7": ("Ubuntu 22.04", "Amazon Linux 2023"),
    "2.8": ("Ubuntu 24.04", "Amazon Linux 2023"),
    "2.9": ("Ubuntu 24.04", "Amazon Linux 2023"),
    "2.10": ("Ubuntu 24.04", "Amazon Linux 2023"),
    "2.13": ("Ubuntu 26.04", "Amazon Linux 2023"),
}
_OWN_FIELDS = ("Name", "Description", "Architecture", "RootDeviceName", "BlockDeviceMappings")
_FILTERS = filters_for(
    "Name", "Architecture", "State", "ImageId", "OwnerId", "ImageType", "Description",
    "RootDeviceType", "RootDeviceName", "VirtualizationType", "CreationDate", "EnaSupport",
    owner_alias="ImageOwnerAlias", is_public="Public",
)  # fmt: skip


def _families() -> Iterator[tuple[str, str, str]]:
    """Each current family's name, architecture and SSM parameter."""
    for arch in ("x86_64", "arm64"):
        arm = arch == "arm64"
        base = f"Deep Learning {'ARM64 ' * arm}Base OSS Nvidia Driver GPU AMI"
        torch = "ARM64 AMI OSS Nvidia Driver" if arm else "OSS Nvidia Driver AMI"
        flavors = [(base, "base-oss-nvidia-driver-gpu", system) for system in _SYSTEMS]
        flavors += [
            (f"Deep Learning {torch} GPU PyTorch {v}", f"oss-nvidia-driver-gpu-pytorch-{v}", system)
            for v, systems in _PYTORCH.items()
            for system in systems
        ]
        for title, flavor, system in flavors:
            path = f"{arch}/{flavor}-{system.lower().replace(' ', '-')}"
            yield f"{title} ({system})", arch, f"/aws/service/deeplearning/ami/{path}/latest/ami-id"


def _add_image(region: Region, name: str, arch: str, owner: str = AMAZON) -> Json:
    digest = hashlib.sha256(f"{region.name}/{owner}/{name}".encode()).hexdigest()
    created = datetime.fromisoformat(f"{name[-8:]}T08:30:00Z")
    # Current images never age into deprecation here, so that the simulator keeps working.
    ends = created + timedelta(730) if created.year < 2026 else now() + timedelta(600)
    device = "/dev/sda1" if "Ubuntu" in name else "/dev/xvda"
    disk = {
        "SnapshotId": f"snap-0{digest[16:32]}",
        "VolumeSize": 75 if "Base" in name else 45,
        "VolumeType": "gp3",
        "DeleteOnTermination": True,
        "Encrypted": False,
    }
    image = {
        "ImageId": f"ami-0{digest[:16]}",
        "Name": name,
        "Description": name[:-9],
        "Architecture": arch,
        "OwnerId": owner,
        "ImageOwnerAlias": "amazon" if owner == AMAZON else None,
        "CreationDate": f"{created:%Y-%m-%dT%H:%M:%S}.000Z",
        "DeprecationTime": f"{ends:%Y-%m-%dT%H:%M}:00.000Z",
        "State": "available",
        "Public": True,
        "ImageType": "machine",
        "PlatformDetails": "Linux/UNIX",
        "UsageOperation": "RunInstances",
        "EnaSupport": True,
        "VirtualizationType": "hvm",
        "RootDeviceType": "ebs",
        "RootDeviceName": device,
        "BlockDeviceMappings": [
            {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"},
            {"DeviceName": device, "Ebs": disk},
        ],
        "deprecated": ends < now(),
        "Tags": [],
    }
    region.tables["image"][str(image["ImageId"])] = image
    return image


def publish_images(region: Region) -> None:
    """Fill a new region with the public images and the parameters that point at the newest."""
    for family, arch, parameter in _families():
        images = [_add_image(region, f"{family} {date}", arch) for date in _DATES]
        region.tables["public-parameter"][parameter] = images[-1]
        _add_image(region, f"{family} 20261221", arch, STRANGER)
    for version, date in (("2.0.0", "20230530"), ("2.0.1", "20230627"), ("2.0.1", "20231003")):
        name = f"Deep Learning AMI GPU PyTorch {version} (Amazon Linux 2) {date}"
        _add_image(region, name, "x86_64")
    name = "Deep Learning AMI GPU PyTorch 2.0.1 (Amazon Linux 2) 20261221"
    _add_image(region, name, "x86_64", STRANGER)


def _own_image(region: Region, params: Json, model: Json) -> Json:
    fields = {key: params[key] for key in _OWN_FIELDS if key in params}
    fields.update(OwnerId=ACCOUNT_ID, ImageOwnerAlias=None, Public=False, DeprecationTime=None)
    fields.update(CreationDate=f"{now():%Y-%m-%dT%H:%M:%S}.000Z", deprecated=False)
    return create(region, "image", params, model | fields)


@action("ec2")
def copy_image(region: Region, params: Json) -> Json:
    source = region.account.regions.get(params["SourceRegion"], region)
    return _own_image(region, params, get(source, "image", params["SourceImageId"]))


@action("ec2")
def register_image(region: Region, params: Json) -> Json:
    """What the request leaves out is as in a Base DLAMI."""
    return _own_image(region, params, region.all("image")[0] | {"Description": None})


@action("ec2")
def describe_images(region: Region, params: Json) -> Json:
    images = select(region, "image", params, "ImageIds")
    if not (params.get("ImageIds") or params.get("IncludeDeprecated")):
        images = [image for image in images if not image["deprecated"]]
    if owners := {ACCOUNT_ID if o == "self" else o for o in params.get("Owners", ())}:
        images = [
            image for image in images if owners & {image["OwnerId"], image["ImageOwnerAlias"]}
        ]
    page, token = paged(filtered(images, params, _FILTERS), params)
    return {"Images": page, "NextToken": token}
