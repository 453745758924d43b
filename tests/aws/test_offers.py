"""What `capacity` asks EC2 for, and how it shows the answer."""

import shlex
from datetime import UTC, datetime, timedelta

import botocore.session
import pytest
from botocore import xform_name
from botocore.validate import validate_parameters

from efalaunch.api.capacity import Capacity
from efalaunch.aws.offers import offer_request, parse_offer
from efalaunch.aws.reservations import Reservation
from efalaunch.cli.commands.capacity import capacity_text
from efalaunch.errors import UsageError
from efalaunch.model.capacity import DAY, CapacityOptions, parse_moment

NOW = datetime(2027, 3, 1, tzinfo=UTC)
P5 = {"type": "p5.48xlarge", "count": 2}
OFFER = {
    "CapacityBlockOfferingId": "cb-0123",
    "InstanceType": "p5.48xlarge",
    "InstanceCount": 2,
    "AvailabilityZone": "us-east-1a",
    "StartDate": NOW,
    "EndDate": NOW + timedelta(hours=35.5),
    "UpfrontFee": "2130.0000",
    "CurrencyCode": "USD",
}


@pytest.fixture(scope="module")
def ec2():
    return botocore.session.get_session().get_service_model("ec2")


@pytest.mark.parametrize(
    ("search", "asked"),
    [
        (P5, {"InstanceType": "p5.48xlarge", "InstanceCount": 2, "CapacityDurationHours": 24}),
        ({**P5, "type": " P5.48xlarge", "duration": 28 * DAY}, {"CapacityDurationHours": 672}),
        ({**P5, "start_after": NOW + timedelta(3)}, {"StartDateRange": NOW + timedelta(3)}),
        ({**P5, "start_after": NOW - timedelta(3)}, {"StartDateRange": None}),
        ({**P5, "end_before": NOW + timedelta(9)}, {"EndDateRange": NOW + timedelta(9)}),
        ({"type": "u-p6e-gb200x72", "count": 2}, {"UltraserverCount": 2, "InstanceType": None}),
        (
            {"type": "p6e-gb200.36xlarge", "count": 36},
            {"UltraserverType": "u-p6e-gb200x72", "UltraserverCount": 2},
        ),
        (
            {"type": "p6e-gb200.36xlarge", "count": 9},
            {"UltraserverType": "u-p6e-gb200x36", "UltraserverCount": 1},
        ),
    ],
)
def test_the_request_fits_botocores_model(ec2, search, asked):
    request = offer_request(CapacityOptions(**search), NOW)
    validate_parameters(request, ec2.operation_model("DescribeCapacityBlockOfferings").input_shape)
    assert {key: request.get(key) for key in asked} == asked


@pytest.mark.parametrize(
    ("search", "advice"),
    [
        ({"count": 2}, "both --type and --count"),
        ({"type": "p5.48xlarge", "duration": DAY}, "both --type and --count"),
        ({**P5, "count": 0}, "1 or more"),
        ({**P5, "count": 65}, "Lower --count"),
        ({**P5, "duration": 30 * DAY}, "28d or 35d"),
        ({**P5, "duration": 3600}, "1d or 2d"),
        ({**P5, "start_after": NOW + timedelta(57)}, "earlier --start-after"),
        ({**P5, "end_before": NOW}, "later date"),
        ({**P5, "start_after": NOW + timedelta(2), "end_before": NOW + timedelta(1)}, "room"),
        ({"type": "p6e-gb200.36xlarge", "count": 2}, "multiple of 9"),
    ],
)
def test_what_ec2_does_not_sell_is_refused_with_the_next_step(search, advice):
    with pytest.raises(UsageError) as refusal:
        offer_request(CapacityOptions(**search), NOW)
    assert advice in refusal.value.remedy


def test_dates_are_in_utc_unless_they_say_otherwise():
    assert parse_moment("2027-03-01") == parse_moment(" 2027-02-28t16:00-08:00") == NOW
    for text in ("tomorrow", "", "0001-01-01T00:00+10:00"):
        with pytest.raises(UsageError, match="not a date"):
            parse_moment(text)


def test_the_purchase_command_has_what_the_api_requires(ec2):
    offer = parse_offer(OFFER)
    words = shlex.split(Capacity("us-east-1", "my team", (), (offer,)).purchase_command(offer))
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    purchase = ec2.operation_model("PurchaseCapacityBlock")
    required = {f"--{xform_name(name, '-')}" for name in purchase.input_shape.required_members}

    assert words[:3] == ["aws", "ec2", xform_name(purchase.name, "-")]
    assert set(flags) == {"--region", "--profile", *required}
    assert flags["--instance-platform"] in purchase.input_shape.members["InstancePlatform"].enum
    assert (flags["--profile"], flags["--capacity-block-offering-id"]) == ("my team", "cb-0123")


def test_offers_are_priced_by_their_real_length_and_one_command_is_shown():
    local = {"AvailabilityZone": "us-east-1-atl-2a", "ZoneType": "local-zone"}
    offers = (parse_offer(OFFER), parse_offer(OFFER | local))
    text = capacity_text(Capacity("us-east-1", None, (), offers), CapacityOptions(**P5))
    assert "1d 11h  $2,130.00  $30.00" in text
    assert "infra deploy --local-zone us-east-1-atl-2a" in text
    assert text.count("purchase-capacity-block") == 1

    nothing = capacity_text(Capacity("us-east-1", None, (), ()), CapacityOptions(**P5))
    assert "No block of 2 x p5.48xlarge for 1d is on offer" in nothing


def test_a_launch_is_suggested_only_into_a_reservation_of_gpus():
    held = tuple(
        Reservation(f"cr-{number}", "active", type_name, "us-east-1a", "use1-az1", 2, 2)
        for number, type_name in enumerate(("m5.large", "p5.48xlarge"))
    )
    text = capacity_text(Capacity("us-east-1", None, held, None), CapacityOptions())
    assert "--capacity-reservation cr-1" in text
