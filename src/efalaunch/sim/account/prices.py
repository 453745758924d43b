"""The Pricing API and spot prices. The figures are examples, the same in every region."""

import hashlib
import json

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import catalog
from efalaunch.sim.account.ec2.resources import filtered, filters_for, paged
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import Region, now
from efalaunch.sim.account.wire import Json

#: Each type has several products, so a loose query gets a wrong price. The last is the plain one.
_VARIANTS: tuple[tuple[Json, float], ...] = (
    ({"marketoption": "CapacityBlock"}, 0),
    ({"capacitystatus": "AllocatedCapacityReservation"}, 0),
    ({"tenancy": "Dedicated"}, 1.1),
    ({"operatingSystem": "RHEL"}, 1.05),
    ({"preInstalledSw": "SQL Web"}, 1.06),
    ({}, 1),
)


def _product(attributes: Json, usd: float) -> Json:
    sku = hashlib.sha256(json.dumps(attributes).encode()).hexdigest()[:16].upper()
    term, rate = f"{sku}.JRTCKXETXF", f"{sku}.JRTCKXETXF.6YS6EN2CT7"
    dimension = {
        "unit": "Hrs",
        "beginRange": "0",
        "endRange": "Inf",
        "description": f"${usd:g} per On Demand {attributes['instanceType']} Instance Hour",
        "appliesTo": [],
        "rateCode": rate,
        "pricePerUnit": {"USD": f"{usd:.10f}"},
    }
    offer = {"priceDimensions": {rate: dimension}, "sku": sku, "offerTermCode": "JRTCKXETXF"}
    return {
        "product": {"productFamily": "Compute Instance", "attributes": attributes, "sku": sku},
        "serviceCode": "AmazonEC2",
        "terms": {"OnDemand": {term: offer | {"termAttributes": {}}}},
    }


@action("pricing")
def get_products(region: Region, params: Json) -> Json:
    message = "The service code was not found"
    require(params["ServiceCode"] == "AmazonEC2", "InvalidParameterException", message)
    wanted = {f["Field"].lower(): f["Value"].lower() for f in params.get("Filters", ())}
    products = []
    for name, usd in catalog.HOURLY_USD.items():
        plain = {
            "servicecode": "AmazonEC2",
            "instanceType": name,
            "regionCode": wanted.get("regioncode", region.name),
            "operatingSystem": "Linux",
            "tenancy": "Shared",
            "preInstalledSw": "NA",
            "licenseModel": "No License required",
            "capacitystatus": "Used",
            "marketoption": "OnDemand",
        }
        for change, factor in _VARIANTS:
            have = {key.lower(): value.lower() for key, value in (plain | change).items()}
            if wanted.items() <= (have | {"productfamily": "compute instance"}).items():
                products.append(_product(plain | change, usd * factor))
    page, token = paged(products, params, 100, range(1, 101))
    reply = {"FormatVersion": "aws_v1", "PriceList": [json.dumps(product) for product in page]}
    return reply | ({"NextToken": token} if token else {})


@action("ec2")
def describe_spot_price_history(region: Region, params: Json) -> Json:
    rows = (
        {
            "InstanceType": name,
            "AvailabilityZone": zone,
            "AvailabilityZoneId": catalog.zones(region.name)[zone],
            "ProductDescription": "Linux/UNIX",
            "SpotPrice": f"{usd * (0.4 + 0.02 * number):.6f}",
            "Timestamp": now().replace(minute=0, second=0, microsecond=0),
        }
        for name, usd in catalog.HOURLY_USD.items()
        for number, zone in enumerate(sorted(catalog.offerings(region.name)[name]))
        if name in params.get("InstanceTypes", [name])
        and zone == params.get("AvailabilityZone", zone)
        and any(
            d.startswith("Linux/UNIX") for d in params.get("ProductDescriptions", ["Linux/UNIX"])
        )
    )
    paths = filters_for("InstanceType", "AvailabilityZone", "ProductDescription")
    page, token = paged(filtered(rows, params, paths), params, 1000, range(1, 1001))
    return {"SpotPriceHistory": page, "NextToken": token or ""}
