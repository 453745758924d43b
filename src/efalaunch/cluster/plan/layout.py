"""Which network interfaces a node gets, worked out from what EC2 says of its type."""

from dataclasses import dataclass, replace
from typing import Literal

from efalaunch.aws.instance_types import Card, InstanceType
from efalaunch.errors import UsageError
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.model.options import NicLayout

LayoutName = Literal["efa", "efa-only"]

#: Types that must not use every card that EC2 lists, with the cards that AWS's guide chooses.
#: GB200's cards share their bandwidth in fours, and these four give each GPU all of its share.
_CHOSEN_CARDS = {"p6e-gb200.36xlarge": (1, 5, 9, 13)}


@dataclass(frozen=True)
class Interface:
    """One interface: its card, its slot on that card, and its InterfaceType."""

    card: int
    device: int
    kind: str

    @property
    def primary(self) -> bool:
        """Device 0 repeats on every card."""
        return self.card == self.device == 0


@dataclass(frozen=True)
class Layout:
    """A node's interfaces, the primary first."""

    name: LayoutName
    interfaces: tuple[Interface, ...]

    @property
    def addresses(self) -> int:
        """How many of the subnet's addresses a node takes."""
        return sum(interface.kind != "efa-only" for interface in self.interfaces)

    @property
    def efa_devices(self) -> int:
        """How many EFA devices a node will have."""
        return sum(interface.kind != "interface" for interface in self.interfaces)


def lacks_card_rule(instance_type: InstanceType) -> bool:
    """Whether it is an UltraServer type, whose cards share bandwidth, that has no chosen cards."""
    return instance_type.name.startswith("p6e-") and instance_type.name not in _CHOSEN_CARDS


def _efa_cards(instance_type: InstanceType) -> list[Card]:
    chosen = _CHOSEN_CARDS.get(instance_type.name)
    cards = [
        card
        for card in instance_type.cards
        if card.interface_types & {"efa", "efa-only"} and (chosen is None or card.index in chosen)
    ]
    return cards[: instance_type.max_efa]


def _efa(cards: list[Card]) -> Layout | str:
    if cards[0].index != 0:
        return "its card 0 takes no EFA"
    for card in cards:
        if "efa" not in card.interface_types:
            return f"its card {card.index} takes only efa-only interfaces"
        if card.index and card.slots < 2:
            return f"its card {card.index} has one slot, so no device 1"
    return Layout("efa", tuple(Interface(card.index, min(card.index, 1), "efa") for card in cards))


def _efa_only(cards: list[Card], max_interfaces: int) -> Layout | str:
    first = [Interface(0, 0, "interface")]
    rest = [card for card in cards if card.index != 0]
    for card in rest:
        if "efa-only" not in card.interface_types:
            return f"its card {card.index} takes no efa-only interface"
    if cards[0].index == 0:
        if (
            cards[0].slots > 1
            and "efa-only" in cards[0].interface_types
            and max_interfaces > len(cards)
        ):
            first.append(Interface(0, 1, "efa-only"))
        else:
            # With no room beside the primary, only the primary itself can carry card 0's EFA.
            first = [Interface(0, 0, "efa")]
    return Layout("efa-only", (*first, *(Interface(card.index, 0, "efa-only") for card in rest)))


def layouts_of(instance_type: InstanceType) -> dict[LayoutName, Layout | str]:
    """Each layout, or else why the type cannot take it."""
    cards = _efa_cards(instance_type)
    if not cards:
        raise UsageError(
            f"{instance_type.name} has no EFA.", "Choose a type from `efalaunch types`."
        )
    return {"efa": _efa(cards), "efa-only": _efa_only(cards, instance_type.max_interfaces)}


def choose_layout(
    instance_type: InstanceType, wanted: NicLayout, count: int, free_addresses: int | None = None
) -> tuple[Layout, str]:
    """The layout to use and, if `auto` passed over `efa`, why."""
    layouts = layouts_of(instance_type)
    efa, efa_only = layouts["efa"], layouts["efa-only"]
    if wanted == "auto" and isinstance(efa_only, Layout):
        if isinstance(efa, str):
            return efa_only, f"{instance_type.name} cannot take the efa layout: {efa}"
        needed = efa.addresses * count
        if free_addresses is not None and needed > free_addresses and efa.addresses > 1:
            return efa_only, (
                f"the efa layout needs {needed:,} addresses, and the subnet has {free_addresses:,}"
            )
    name: LayoutName = "efa-only" if wanted == "efa-only" else "efa"
    chosen = layouts[name]
    if isinstance(chosen, str):
        possible = [other for other, layout in layouts.items() if isinstance(layout, Layout)]
        raise UsageError(
            f"{instance_type.name} cannot take the {name} layout: {chosen}.",
            f"Use --nic-layout {possible[0]}." if possible else "Choose another type.",
        )
    return chosen, ""


def hardware_for(instance_type: InstanceType) -> Hardware:
    """What a node of ours should have. Both layouts give it the same number of EFA devices."""
    known = KNOWN_HARDWARE.get(instance_type.name) or Hardware(instance_type.name, 0, 0, None)
    return replace(
        known,
        gpus=instance_type.gpus,
        efa_devices=len(_efa_cards(instance_type)),
        gbps=known.gbps or instance_type.gbps,
        nvme_gb=instance_type.nvme_gb,
    )
