"""Reading back how a running instance was launched, and telling EC2 of one that is faulty."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from efalaunch.aws.calls import batches, filters, tags_of
from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.errors import AwsError
from efalaunch.model import tags

_MAX_REPORTED = 100


@dataclass(frozen=True)
class Launched:
    """What EC2 says of one instance, in EC2's own form."""

    instance: Mapping[str, Any]
    #: The volumes that it was launched with, by device. Any attached later lack our tags.
    volumes: Mapping[str, Mapping[str, Any]]
    user_data: bytes


def read_launch(aws: Aws, instance_id: str) -> Launched:
    """The instance must not have begun to terminate, which takes its interfaces away."""
    with translated("reading how the nodes were launched"):
        answer = aws.ec2.describe_instance_attribute(InstanceId=instance_id, Attribute="userData")
        attached = filters({"attachment.instance-id": instance_id})
        volumes = aws.ec2.describe_volumes(Filters=attached)["Volumes"]
        reservations = aws.ec2.describe_instances(InstanceIds=[instance_id])["Reservations"]
    found = [item for each in reservations for item in each["Instances"]]
    if not found or found[0]["State"]["Name"] in ("shutting-down", "terminated"):
        raise AwsError(f"{instance_id} ended while its launch was being read.", "Try again.")
    return Launched(
        found[0],
        {
            place["Device"]: volume
            for volume in volumes
            for place in volume["Attachments"]
            if place["InstanceId"] == instance_id and tags.CLUSTER_ID in tags_of(volume)
        },
        # botocore encodes user data on the way out, and does not decode it on the way in.
        base64.b64decode(answer.get("UserData", {}).get("Value") or ""),
    )


def report_impaired(aws: Aws, ids: Sequence[str], *, answering: bool) -> None:
    """Give EC2 feedback on running instances. It changes nothing that we can see."""
    with translated("reporting faulty nodes to EC2"):
        for batch in batches(ids, _MAX_REPORTED):
            aws.ec2.report_instance_status(
                Instances=batch,
                Status="impaired",
                ReasonCodes=["performance-other" if answering else "unresponsive"],
            )
