"""One account and region: credentials, clients and whose clusters these are."""

import logging
import os
import re
import threading
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import boto3
import botocore.session
from botocore.config import Config
from botocore.utils import parse_timestamp

from efalaunch.aws.clock import Clock
from efalaunch.aws.created import Made
from efalaunch.aws.errors import translated
from efalaunch.aws.replies import before_parse
from efalaunch.errors import CredentialsError, EfalaunchError, UsageError
from efalaunch.model.endpoints import stand_in
from efalaunch.model.options import AwsOptions, require
from efalaunch.model.version import __version__

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_pricing import PricingClient
    from mypy_boto3_service_quotas import ServiceQuotasClient
    from mypy_boto3_ssm import SSMClient
    from mypy_boto3_sts import STSClient

log = logging.getLogger("efalaunch.aws")

_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d{1,2}\Z")
#: A timestamp, run number or random id in a role session's name.
_GENERATED = re.compile(r"\d{9}|[0-9a-f]{16}|[0-9a-f]{8}-[0-9a-f]{4}-", re.IGNORECASE)

_PATIENT = Config(
    retries={"mode": "standard", "total_max_attempts": 8},
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=32,
    user_agent_extra=f"efalaunch/{__version__}",
)
#: For services that only advise, and that a private network often cannot reach.
_BRIEF = Config(
    retries={"mode": "standard", "total_max_attempts": 3}, connect_timeout=3, read_timeout=10
)
_ONCE = Config(retries={"mode": "standard", "total_max_attempts": 1}, read_timeout=120)


def owner_of(arn: str) -> str:
    """A name for a caller that is the same tomorrow.

    People who share a role differ in their session's name, so that stays, unless a tool made it
    up for this one session.
    """
    resource = arn.split(":", 5)[-1]
    kind, _, rest = resource.partition("/")
    if kind != "assumed-role":
        return resource[-256:]
    role, _, session = rest.partition("/")
    lasting = role.startswith("AWSReservedSSO_") or "@" in session or session.startswith("i-")
    return f"role/{rest}" if lasting or not _GENERATED.search(session) else f"role/{role}"


def _expiry_in(variable: str) -> datetime | None:
    text = os.environ.get(variable, "")
    if not text:
        return None
    try:
        moment = parse_timestamp(text)
    except (ValueError, RuntimeError):
        moment = None
    if moment is None or moment.tzinfo is None:
        raise UsageError(
            f"{variable} is not a time with a zone: {text[:40]!r}.",
            "Write it like 2030-01-31T18:00:00Z, or unset it.",
        )
    return moment


def _log_call(model: Any, **_: object) -> None:
    # Arguments stay out: user data may hold secrets.
    log.debug("%s:%s", model.service_model.service_name, model.name)


def _core() -> botocore.session.Session:
    """A large launch describes thousands of things, and botocore is slow to parse a timestamp."""
    core = botocore.session.get_session()
    parsers = core.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=_timestamp)
    return core


def _timestamp(value: Any) -> datetime:
    if isinstance(value, str) and value.endswith("Z"):
        with suppress(ValueError):
            return datetime.fromisoformat(value)
    return parse_timestamp(value)


class Aws:
    """Clients for one region, made on first use. Any thread may use it."""

    def __init__(self, options: AwsOptions, clock: Clock | None = None) -> None:
        self.options = options
        self.clock = clock or Clock()
        # The AWS CLI reads AWS_REGION before AWS_DEFAULT_REGION; boto3 reads only the second.
        region = (options.region or os.environ.get("AWS_REGION") or "").strip().lower()
        with translated("reading the AWS configuration"):
            self.session = boto3.Session(
                profile_name=options.profile, region_name=region or None, botocore_session=_core()
            )
            self.region: str = self.session.region_name
        require(self.region, "No AWS region is set.", "Give --region, or set AWS_REGION.")
        require(
            _REGION.match(self.region),
            f"{self.region[:40]!r} is not a region.",
            "Give one like us-east-1; a zone goes in --zone.",
        )
        require(
            options.owner is None or (options.owner.isprintable() and len(options.owner) <= 256),
            "The owner's name cannot go in a tag.",
            "Give --owner up to 256 printable characters.",
        )
        if os.environ.get("AWS_ACCESS_KEY_ID") and not options.profile:
            _expiry_in("AWS_CREDENTIAL_EXPIRATION")
        self.session.events.register("before-call", _log_call)
        self.session.events.register("before-parse.ec2", before_parse)
        self._lock = threading.Lock()
        #: By cluster id.
        self.made: defaultdict[str, Made] = defaultdict(Made)

    def client(self, service: str, config: Config | None = None, region: str | None = None) -> Any:
        """A new client. A boto3 session must not make two at once."""
        with self._lock, translated("loading the credentials"):
            try:
                return self.session.client(  # type: ignore[call-overload]
                    service, region_name=region, config=_PATIENT.merge(config or Config())
                )
            except ValueError as error:
                raise UsageError(f"{error}.", "Check AWS_ENDPOINT_URL.") from None

    @cached_property
    def ec2(self) -> "EC2Client":
        """Amazon EC2."""
        return cast("EC2Client", self.client("ec2"))

    @cached_property
    def once(self) -> "_Unretried":
        """Clients that never repeat a call."""
        return _Unretried(self.client("ec2", _ONCE))

    @cached_property
    def ssm(self) -> "SSMClient":
        """Systems Manager."""
        return cast("SSMClient", self.client("ssm"))

    @cached_property
    def cloudformation(self) -> "CloudFormationClient":
        """CloudFormation."""
        return cast("CloudFormationClient", self.client("cloudformation"))

    @cached_property
    def sts(self) -> "STSClient":
        """The Security Token Service."""
        return cast("STSClient", self.client("sts"))

    @cached_property
    def quotas(self) -> "ServiceQuotasClient":
        """Service Quotas."""
        return cast("ServiceQuotasClient", self.client("service-quotas", _BRIEF))

    @cached_property
    def pricing(self) -> "PricingClient":
        """The Price List API, which lives in few regions and answers for all."""
        region = "cn-northwest-1" if self.region.startswith("cn-") else "us-east-1"
        return cast("PricingClient", self.client("pricing", _BRIEF, region))

    @cached_property
    def endpoint(self) -> str | None:
        """The URL that stands in for EC2, without any password; None on real AWS."""
        return stand_in(self.ec2.meta.endpoint_url)

    @cached_property
    def _identity(self) -> tuple[str, str]:
        with translated("asking who you are"):
            answer = self.sts.get_caller_identity()
        return answer["Account"], answer["Arn"]

    @property
    def credentials_expire_at(self) -> datetime | None:
        """When credentials that cannot be renewed end. None if they renew, or do not say."""
        with translated("loading the credentials"):
            credentials = self.session.get_credentials()
        if credentials is None or credentials.method != "env":
            return None
        return _expiry_in("AWS_CREDENTIAL_EXPIRATION")

    def credentials_failure(self) -> CredentialsError | None:
        """Ask AWS whether it still takes the credentials, and return its refusal."""
        try:
            with translated("checking them"):
                self.client("sts", _BRIEF).get_caller_identity()
        except EfalaunchError as error:
            return error if isinstance(error, CredentialsError) else None
        return None

    @property
    def account(self) -> str:
        """The account's number."""
        return self._identity[0]

    @property
    def owner(self) -> str:
        """Whose clusters these are."""
        return (self.options.owner or "").strip() or owner_of(self._identity[1])


class _Unretried:
    """The SDK would repeat a launch that found no capacity, and hide that a reply was lost."""

    def __init__(self, ec2: "EC2Client") -> None:
        self.ec2 = ec2
