"""`types`: a region's EFA instance types."""

from dataclasses import dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.aws.instance_types import InstanceType, efa_types
from efalaunch.cluster.plan.layout import hardware_for, layouts_of
from efalaunch.model.options import AwsOptions
from efalaunch.util.text import natural_key


@dataclass(frozen=True)
class InstanceTypes:
    """What `types` found."""

    region: str
    types: tuple[InstanceType, ...]

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {"region": self.region, "types": list(map(_type_json, self.types))}


def types(match: str = "", *, gpu: bool = False, aws: AwsOptions | None = None) -> InstanceTypes:
    """List the EFA types with `match` in their name; with `gpu`, only those with NVIDIA GPUs."""
    account = open_account(aws)
    found = [
        instance_type
        for instance_type in efa_types(account)
        if match.strip().lower() in instance_type.name and (instance_type.gpus or not gpu)
    ]
    # GPU types come last, where they stay on the screen.
    found.sort(key=lambda item: (bool(item.gpus), natural_key(item.name)))
    return InstanceTypes(account.region, tuple(found))


def _type_json(instance_type: InstanceType) -> dict[str, Any]:
    hardware = hardware_for(instance_type)
    return {
        "name": instance_type.name,
        "architecture": instance_type.architecture,
        "vcpus": instance_type.vcpus,
        "gpus": instance_type.gpus,
        "accelerators": instance_type.accelerators or None,
        "gbps": hardware.gbps,
        "network_cards": len(instance_type.cards),
        "efa_devices": hardware.efa_devices,
        "layouts": {
            name: {"interfaces": len(layout.interfaces), "addresses": layout.addresses}
            for name, layout in layouts_of(instance_type).items()
            if not isinstance(layout, str)
        },
    }
