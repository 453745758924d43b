"""Both interface layouts, held to EC2's rules on every EFA type that moto describes."""

import gzip
import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.aws.instance_types import Card, InstanceType, parse_gbps, parse_instance_type
from efalaunch.cluster.plan.layout import Layout, choose_layout, hardware_for, layouts_of
from efalaunch.errors import UsageError
from efalaunch.model.hardware import KNOWN_HARDWARE

ANY = frozenset({"interface", "efa", "efa-only"})


def made_up(name, cards, max_efa):
    return InstanceType(
        name=name,
        architecture="arm64",
        vcpus=144,
        cards=tuple(cards),
        max_efa=max_efa,
        max_interfaces=sum(card.slots for card in cards),
        gbps=1600,
        gpus=4,
        accelerators="4 GB200",
        nvme_gb=None,
        usage_classes=frozenset(),
        takes_cluster_placement=True,
    )


@pytest.fixture(scope="module")
def types():
    data = Path(find_spec("moto").origin).parent / "ec2/resources/instance_types.json.gz"
    found = map(parse_instance_type, json.loads(gzip.decompress(data.read_bytes())).values())
    cards = [
        Card(n, 1, frozenset({"efa-only"})) if n % 2 else Card(n, 2, ANY) for n in range(1, 17)
    ]
    gb200 = made_up("p6e-gb200.36xlarge", [Card(0, 2, frozenset({"interface"})), *cards], 16)
    return {gb200.name: gb200} | {instance_type.name: instance_type for instance_type in found}


def slots(layout):
    return [(i.card, i.device, i.kind) for i in layout.interfaces]


def assert_ec2_accepts(instance_type, layout):
    cards = {card.index: card for card in instance_type.cards}
    assert slots(layout)[0] in ((0, 0, "efa"), (0, 0, "interface"))
    assert len({slot[:2] for slot in slots(layout)}) == len(layout.interfaces)
    assert len(layout.interfaces) <= instance_type.max_interfaces
    for card, device, kind in slots(layout):
        assert device < cards[card].slots
        assert kind in cards[card].interface_types
    efas = Counter(card for card, _, kind in slots(layout) if kind != "interface")
    assert set(efas.values()) == {1}
    assert len(efas) == hardware_for(instance_type).efa_devices <= instance_type.max_efa


def test_every_efa_type_gets_valid_layouts_that_use_all_its_efas(types):
    efa_types = [instance_type for instance_type in types.values() if instance_type.max_efa]
    assert len(efa_types) > 300
    refused = set()
    for instance_type in efa_types:
        layouts = layouts_of(instance_type)
        assert layouts["efa-only"].addresses == 1
        for layout in layouts.values():
            if isinstance(layout, str):
                refused.add(instance_type.name)
                continue
            assert_ec2_accepts(instance_type, layout)
            assert layout.efa_devices == instance_type.max_efa or "gb200" in instance_type.name
    assert refused == {
        "hpc6id.32xlarge",
        "p6-b300.48xlarge",
        "p6e-gb200.36xlarge",
        "p7-rubin.48xlarge",
    }


def test_p5_defaults_to_32_efa_interfaces(types):
    layout, why = choose_layout(types["p5.48xlarge"], "auto", 255, free_addresses=8187)
    assert slots(layout) == [(0, 0, "efa"), *((card, 1, "efa") for card in range(1, 32))]
    assert not why


def test_auto_saves_addresses_when_the_subnet_is_short_and_says_so(types):
    layout, why = choose_layout(types["p5.48xlarge"], "auto", 256, free_addresses=8187)
    rest = [(card, 0, "efa-only") for card in range(1, 32)]
    assert slots(layout) == [(0, 0, "interface"), (0, 1, "efa-only"), *rest]
    assert "8,192" in why
    assert "8,187" in why


@pytest.mark.parametrize(
    ("name", "primary", "cards"),
    [
        ("p6-b300.48xlarge", "interface", range(1, 17)),
        ("p6e-gb200.36xlarge", "interface", (1, 5, 9, 13)),
        ("hpc6id.32xlarge", "efa", (1,)),
    ],
)
def test_a_layout_that_a_type_cannot_take_is_refused_with_the_one_it_can(
    types, name, primary, cards
):
    with pytest.raises(UsageError, match="--nic-layout efa-only"):
        choose_layout(types[name], "efa", 2)
    layout, why = choose_layout(types[name], "auto", 2)
    assert slots(layout) == [(0, 0, primary), *((card, 0, "efa-only") for card in cards)]
    assert name in why


def test_a_type_without_efa_is_refused(types):
    with pytest.raises(UsageError, match="has no EFA"):
        choose_layout(types["t3.micro"], "auto", 2)


def test_ec2s_data_agrees_with_the_built_in_expectations(types):
    for name, known in KNOWN_HARDWARE.items():
        found = hardware_for(types[name])
        assert (found.gpus, found.efa_devices) == (known.gpus, known.efa_devices), name
        assert types[name].gbps == known.gbps, name
    assert hardware_for(types["trn1.32xlarge"]).gpus == 0


@pytest.mark.parametrize(
    ("text", "gbps"), [("4x 100 Gigabit", 400), ("Up to 12.5 Gigabit", 12.5), ("Moderate", None)]
)
def test_line_rates(text, gbps):
    assert parse_gbps(text) == gbps


@given(
    first=st.tuples(st.integers(1, 4), st.sampled_from([ANY, ANY - {"efa-only"}, {"interface"}])),
    rest=st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from([ANY, ANY - {"efa-only"}, {"efa-only"}])),
        min_size=1,
        max_size=8,
    ),
    max_efa=st.integers(1, 9),
)
def test_whatever_cards_a_future_type_has_no_invalid_layout_is_offered(first, rest, max_efa):
    cards = [Card(n, room, frozenset(kinds)) for n, (room, kinds) in enumerate([first, *rest])]
    instance_type = made_up("p9.large", cards, max_efa)
    for layout in layouts_of(instance_type).values():
        if isinstance(layout, Layout):
            assert_ec2_accepts(instance_type, layout)
