"""cdk-nag findings that are accepted, each beside its cause. This needs no cdk-nag itself."""

from aws_cdk import Acknowledgment, Aws, Validations
from constructs import Construct

_AS_REPORTED = {
    Aws.PARTITION: "<AWS::Partition>",
    Aws.REGION: "<AWS::Region>",
    Aws.ACCOUNT_ID: "<AWS::AccountId>",
}


def accept(construct: Construct, finding: str, reason: str) -> None:
    """Accept one finding of the AWS Solutions pack, such as 'VPC7' or 'IAM5[Resource::*]'."""
    for token, text in _AS_REPORTED.items():
        finding = finding.replace(token, text)
    Validations.of(construct).acknowledge(
        Acknowledgment(id=f"AwsSolutions-{finding}", reason=reason)
    )
