"""What a node costs an hour."""

import json
from collections.abc import Iterable
from typing import Any

from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws


def parse_price(products: Iterable[str]) -> float | None:
    """The hourly on-demand price in the Price List's documents. A Capacity Block lists as 0."""
    prices = [
        float(dimension.get("pricePerUnit", {}).get("USD", 0))
        for product in map(json.loads, products)
        for term in product.get("terms", {}).get("OnDemand", {}).values()
        for dimension in term.get("priceDimensions", {}).values()
        if dimension.get("unit", "Hrs").lower() in ("hrs", "hours")
    ]
    return max(prices, default=0) or None


def on_demand_price(
    aws: Aws, instance_type: str, tenancy: str = "default", border_group: str | None = None
) -> float | None:
    """The list price for Linux, in US dollars. A Local Zone is listed as a region of its own."""
    terms = {
        "instanceType": instance_type,
        "regionCode": border_group or aws.region,
        "operatingSystem": "Linux",
        "tenancy": "Dedicated" if tenancy == "dedicated" else "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
    }
    matches: list[Any] = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in terms.items()]
    with translated("looking up the price"):
        pages = aws.pricing.get_paginator("get_products").paginate(
            ServiceCode="AmazonEC2", Filters=matches
        )
        return parse_price(product for page in pages for product in page["PriceList"])


def spot_prices(aws: Aws, instance_type: Any) -> dict[str, float]:
    """The current Spot price in each zone."""
    with translated("looking up the Spot price"):
        history = aws.ec2.describe_spot_price_history(
            InstanceTypes=[instance_type],
            ProductDescriptions=["Linux/UNIX"],
            StartTime=aws.clock.now(),
        )["SpotPriceHistory"]
    oldest_first = sorted(history, key=lambda entry: entry["Timestamp"])
    return {entry["AvailabilityZone"]: float(entry["SpotPrice"]) for entry in oldest_first}
