"""Asking EC2, with DryRun, whether it would accept the calls of a launch."""

from collections.abc import Callable, Mapping
from typing import Any

from efalaunch.aws.calls import tag_specifications
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.aws.zones import in_border_group
from efalaunch.errors import EfalaunchError
from efalaunch.util.parallel import fan_out


def rehearse(
    aws: Aws,
    request: Mapping[str, Any],
    *,
    cluster_tags: Mapping[str, str],
    public_key: str,
    group_name: str,
    vpc_id: str,
    with_address: bool,
    border_group: str | None = None,
) -> dict[str, EfalaunchError]:
    """The refusals, by action. Nothing is made."""
    # The key pair does not exist yet. One node, because EC2 also limits the rate of instances.
    launch = {k: v for k, v in request.items() if k not in ("KeyName", "ClientToken")}
    launch |= {"MinCount": 1, "MaxCount": 1}
    calls: dict[str, Callable[[], object]] = {
        "RunInstances": lambda: aws.ec2.run_instances(DryRun=True, **launch),
        "ImportKeyPair": lambda: aws.ec2.import_key_pair(
            DryRun=True,
            KeyName=request["KeyName"],
            PublicKeyMaterial=public_key.encode(),
            TagSpecifications=tag_specifications(cluster_tags, "key-pair"),
        ),
        "CreateSecurityGroup": lambda: aws.ec2.create_security_group(
            DryRun=True,
            GroupName=group_name,
            Description="A dry run",
            VpcId=vpc_id,
            TagSpecifications=tag_specifications(cluster_tags, "security-group"),
        ),
    }
    if with_address:
        calls["AllocateAddress"] = lambda: aws.ec2.allocate_address(
            DryRun=True,
            Domain="vpc",
            TagSpecifications=tag_specifications(cluster_tags, "elastic-ip"),
            **in_border_group(border_group),
        )

    def refusal(action: str) -> EfalaunchError | None:
        try:
            with translated(f"trying {action} as a dry run"):
                calls[action]()
        except EfalaunchError as error:
            return None if error_code(error) == "DryRunOperation" else error
        return None

    return {action: error for action, error in fan_out(refusal, calls).items() if error}
