"""botocore's errors, grouped by meaning and turned into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from efalaunch.errors import AwsError, CapacityError, CredentialsError, EfalaunchError, UsageError
from efalaunch.util.text import printable

DENIED = frozenset(
    {
        "AccessDenied",
        "AccessDeniedException",
        "Blocked",
        "OptInRequired",
        "UnauthorizedOperation",
    }
)
BAD_CREDENTIALS = frozenset(
    {
        "AuthFailure",
        "ExpiredToken",
        "ExpiredTokenException",
        "InvalidClientTokenId",
        "InvalidSignatureException",
        "MissingAuthenticationToken",
        "RequestExpired",
        "SignatureDoesNotMatch",
        "UnrecognizedClientException",
    }
)
THROTTLED = frozenset(
    {
        "RequestLimitExceeded",
        "RequestResourceCountExceeded",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
    }
)
NO_CAPACITY = frozenset(
    {
        "InsufficientCapacity",
        "InsufficientHostCapacity",
        "InsufficientInstanceCapacity",
        "InsufficientReservedInstanceCapacity",
        "InsufficientVolumeCapacity",
        "ReservationCapacityExceeded",
        "SpotMaxPriceTooLow",
        "UnfulfillableCapacity",
    }
)
OVER_QUOTA = frozenset(
    {
        "AddressLimitExceeded",
        "InstanceLimitExceeded",
        "KeyPairLimitExceeded",
        "MaxSpotInstanceCountExceeded",
        "NetworkInterfaceLimitExceeded",
        "SecurityGroupLimitExceeded",
        "VcpuLimitExceeded",
        "VolumeLimitExceeded",
    }
)
_OUTAGE = frozenset({"InternalError", "InternalFailure", "ServiceUnavailable", "Unavailable"})
_NO_REPLY = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
)
_NOT_LOADED = (
    boto.CredentialRetrievalError,
    boto.LoginError,
    boto.SSOError,
    boto.TokenRetrievalError,
)
#: What the first release's operator policy allows. A stack that has not been deployed again since
#: then denies every other call.
_FIRST_POLICY = frozenset(
    """
    AllocateAddress AssociateAddress AuthorizeSecurityGroupIngress CreateSecurityGroup CreateTags
    DeleteKeyPair DeleteNetworkInterface DeleteSecurityGroup DeleteTags DeleteVolume
    DescribeAddresses DescribeAvailabilityZones DescribeCapacityReservations DescribeImages
    DescribeInstanceConnectEndpoints DescribeInstanceTopology DescribeInstanceTypeOfferings
    DescribeInstanceTypes DescribeInstances DescribeKeyPairs DescribeNetworkInterfaces
    DescribePlacementGroups DescribeRouteTables DescribeSecurityGroups DescribeSpotPriceHistory
    DescribeStackEvents DescribeStacks DescribeSubnets DescribeVolumes DescribeVpcEndpoints
    DescribeVpcs DisassociateAddress GetAWSDefaultServiceQuota GetConsoleOutput GetParameters
    GetProducts GetServiceQuota ImportKeyPair ModifyInstanceAttribute ReleaseAddress ResumeSession
    RevokeSecurityGroupEgress RunInstances StartSession TerminateInstances TerminateSession
    """.split()  # noqa: SIM905
)
#: No operator policy allows the calls that change the stack itself.
_STACK_CALL = re.compile("Stack|ChangeSet|Template")
#: botocore raises a bare RuntimeError with these words for credentials that it cannot renew.
_STILL_EXPIRED = "refreshed credentials are still expired"
_SIGN_IN = "Sign in again (aws login, aws sso login or aws configure), or choose another --profile."


def _origin(error: BaseException) -> BaseException:
    """botocore's own error, if this is our translation of one."""
    if isinstance(error, EfalaunchError) and error.__cause__ is not None:
        return _origin(error.__cause__)
    return error


def error_code(error: BaseException) -> str:
    """AWS's code for an error, translated or not. Empty if AWS gave no answer."""
    origin = _origin(error)
    if isinstance(origin, boto.ClientError):
        return str(origin.response.get("Error", {}).get("Code") or "")
    return ""


def error_message(error: BaseException) -> str:
    """AWS's words for an error, on one line."""
    origin = _origin(error)
    text = "the AWS credentials have expired" if _STILL_EXPIRED in str(origin) else str(origin)
    if isinstance(origin, boto.ClientError):
        text = origin.response.get("Error", {}).get("Message") or error_code(origin)
    # The encoded part is a kilobyte that only sts:DecodeAuthorizationMessage can read.
    text = text.partition("Encoded authorization failure message")[0]
    return " ".join(printable(text).split())[:600].rstrip(".")


def outcome_unknown(error: BaseException) -> bool:
    """Whether a failed call may have taken effect all the same."""
    origin, code = _origin(error), error_code(error)
    if code in NO_CAPACITY | THROTTLED:  # EC2 sends these refusals as HTTP 500 and 503.
        return False
    if isinstance(origin, boto.ClientError):
        status = origin.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return code in _OUTAGE or status >= 500
    return isinstance(origin, _NO_REPLY)


def is_transient(error: BaseException) -> bool:
    """Whether the same call may well succeed a moment later."""
    return error_code(error) in THROTTLED or outcome_unknown(error)


def is_unknown_profile(error: BaseException) -> bool:
    """EC2 says the same of a wrong instance profile and of one that IAM has only just made."""
    return "Invalid IAM Instance Profile" in error_message(error)


@contextmanager
def translated(activity: str) -> Iterator[None]:
    """Raise our errors for botocore's. `activity` reads like 'describing the stack'."""
    try:
        yield
    except boto.ClientError as error:
        raise _from_answer(error, activity) from error
    except (boto.BotoCoreError, ResponseParserError) as error:
        raise _from_silence(error, activity) from error
    except RuntimeError as error:
        if _STILL_EXPIRED not in str(error):
            raise
        raise CredentialsError(
            f"The AWS credentials had expired before {activity}.", _SIGN_IN
        ) from error


def remedy_for_denial(operation: str) -> str:
    """What to do when IAM denies this call, such as RunInstances."""
    if _STACK_CALL.search(operation) and operation not in _FIRST_POLICY:
        return "Changing the stack takes an administrator's credentials; give --profile."
    if operation in _FIRST_POLICY:
        return "Ask for the operator policy that the efalaunch stack makes."
    return (
        "The operator policy of an older stack lacks this action. "
        "Have an administrator run `efalaunch infra deploy`, which updates it."
    )


def _from_answer(error: boto.ClientError, activity: str) -> EfalaunchError:
    code = error_code(error)
    said = f"while {activity}: {error_message(error)} ({code})."
    if code in BAD_CREDENTIALS:
        return CredentialsError(
            f"AWS rejected the credentials {said}",
            f"{_SIGN_IN} Check too that the region is enabled for the account.",
        )
    if code in DENIED:
        operation = error.operation_name
        return UsageError(f"AWS denied {operation} {said}", remedy_for_denial(operation))
    if code in NO_CAPACITY:
        return CapacityError(f"AWS had no capacity {said}", "Try again later.")
    if code in OVER_QUOTA:
        return CapacityError(
            f"A quota was reached {said}", "Free some, or ask for more in Service Quotas."
        )
    if is_transient(error):
        return AwsError(f"AWS kept failing {said}", "Try again in a few minutes.")
    return UsageError(f"AWS refused {error.operation_name} {said}")


def _from_silence(error: Exception, activity: str) -> EfalaunchError:
    said = error_message(error)
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        return UsageError(
            "No AWS credentials were found.",
            "Run aws configure or aws sso login, or give --profile. "
            "To try efalaunch with no account, put `efalaunch-sim --` before the command.",
        )
    if isinstance(error, boto.ProfileNotFound | boto.ConfigParseError | boto.InvalidConfigError):
        return UsageError(f"{said}.", "Check --profile, AWS_PROFILE and ~/.aws/config.")
    if isinstance(error, _NOT_LOADED):
        return CredentialsError(f"The AWS credentials could not be loaded: {said}.", _SIGN_IN)
    if outcome_unknown(error):
        return AwsError(
            f"AWS gave no usable answer while {activity}: {said}.",
            "Check the region's name, the network and any proxy, then try again.",
        )
    return UsageError(f"The AWS client failed while {activity}: {said}.")
