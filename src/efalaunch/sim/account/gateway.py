"""One AWS request, from its bytes to its reply: who may call, who answers, and what goes wrong."""

import fnmatch
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from botocore.model import OperationModel

from efalaunch.sim.account import prices, wire
from efalaunch.sim.account.actions import find_action
from efalaunch.sim.account.cfn.preset import deploy_packaged_stacks
from efalaunch.sim.account.ec2 import (
    blocks,
    catalog,
    feedback,
    instances,
    launch,
    routing,
    status,
    tags,
)
from efalaunch.sim.account.ec2.default_vpc import build_default_vpc
from efalaunch.sim.account.ec2.groups import drop_self_egress, restore_self_egress
from efalaunch.sim.account.ec2.images import publish_images
from efalaunch.sim.account.ec2.resources import KINDS, get, kind_of
from efalaunch.sim.account.errors import DryRunError, NotMineError, RefusalError, require
from efalaunch.sim.account.moto_bridge import Reply
from efalaunch.sim.account.permissions import denial, require_operator
from efalaunch.sim.account.state import Account, Region, log
from efalaunch.sim.account.throttle import Throttle, is_mutation
from efalaunch.sim.account.wire import Json

#: The longest that a reply is held for a test.
HOLD_SECONDS = 120
#: Importing a module registers its actions. These import the rest.
ACTION_MODULES = (blocks, feedback, instances, launch, prices, routing, status, tags)
#: botocore's name for each service that the layer reads, by its name in a signature.
_SERVICES = {
    "ec2": "ec2", "cloudformation": "cloudformation", "sts": "sts", "ssm": "ssm", "iam": "iam",
    "servicequotas": "service-quotas", "pricing": "pricing",
    "ec2-instance-connect": "ec2-instance-connect",
}  # fmt: skip
_CREDENTIAL = re.compile(r"Credential=([^/]+)/\d{8}/([\w-]+)/([\w-]+)/aws4_request")


@dataclass(frozen=True)
class Request:
    """An HTTP request."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes


@dataclass
class Hold:
    """A reply to keep back, so that a test can kill the caller between a change and its news."""

    mutations_left: int
    action: str | None = None
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Gateway:
    """The front door of the account."""

    def __init__(self, account: Account, bare: bool) -> None:
        self.account = account
        #: Actions from outside the account, which are called without its lock.
        self.extra_actions: dict[tuple[str, str], Callable[[str, Json], Json]] = {}
        #: Patterns such as `ec2:Describe*`.
        self.denied: list[str] = []
        #: Whether the caller has only the stack's operator policy.
        self.operator_policy = False
        self.hold: Hold | None = None
        #: Each mutating action that succeeded, in order.
        self.mutations: list[str] = []
        self._bare = bare
        self._throttle = Throttle()

    def region(self, name: str) -> Region:
        """A region, which gets its images and stacks when it is first used."""
        with self.account.lock:
            if name not in self.account.regions:
                require(name in catalog.region_names(), "InvalidRegion", f"No such region: {name}")
                region = self.account.regions[name] = Region(self.account, name)
                publish_images(region)
                build_default_vpc(region)
                if not self._bare:
                    deploy_packaged_stacks(region)
                self.apply_faults()
            return self.account.regions[name]

    def apply_faults(self) -> None:
        """Make the resources agree with the account's faults."""
        broken = self.account.has_fault("no-egress-rule")
        for region in self.account.regions.values():
            (drop_self_egress if broken else restore_self_egress)(region)

    def is_own_key(self, key: str) -> bool:
        """Whether this is the simulator's access key."""
        return secrets.compare_digest(key.encode(), self.account.access_key.encode())

    def handle(self, request: Request) -> Reply | None:
        """The reply, or None to drop the connection."""
        scope = _CREDENTIAL.search(request.headers.get("authorization", ""))
        key, region_name, prefix = scope.groups() if scope else ("", "", "ec2")
        service = _SERVICES.get(prefix)
        protocol = wire.service_model(service).protocol if service else "query"
        try:
            if not self.is_own_key(key):
                codes = {"ec2": "AuthFailure", "json": "UnrecognizedClientException"}
                message = "The security token included in the request is invalid."
                raise RefusalError(codes.get(protocol, "InvalidClientTokenId"), message, 403)
            if service is None:
                return self._forward(request)
            return self._handle(request, self.region(region_name), service, prefix)
        except RefusalError as error:
            refusal = error
        except Exception as error:
            log.exception("efalaunch-sim: internal error")
            refusal = RefusalError("SimulatorError", repr(error))
        content_type, body = wire.render_error(protocol, refusal)
        return refusal.status, [("Content-Type", content_type)], body

    def _forward(self, request: Request) -> Reply:
        return self.account.moto.forward(
            request.method, request.path, request.headers, request.body
        )

    def _handle(self, request: Request, region: Region, service: str, prefix: str) -> Reply | None:
        operation, params = _parse(request, service)
        name, account = operation.name, self.account
        with account.lock:
            (account.dry_runs if params.get("DryRun") else account.api_calls)[name] += 1
            self._throttle.charge(
                region.name, service, name, params, account.has_fault("api-throttle")
            )
            self._check_permission(region, f"{prefix}:{name}", params)
        try:
            content_type, body = self._answer(region, service, operation, params)
            reply: Reply = (200, [("Content-Type", content_type)], body)
        except NotMineError:
            reply = self._forward(request)
        finally:
            account.flush()
        return reply if reply[0] != 200 or self._deliver(name) else None

    def _answer(
        self, region: Region, service: str, operation: OperationModel, params: Json
    ) -> tuple[str, bytes]:
        name = operation.name
        if extra := self.extra_actions.get((service, name)):
            return wire.render(operation, extra(region.name, params))
        answer = find_action(service, name)
        if answer is None:
            # moto would make these changes out of the layer's sight, and not on loopback.
            ours = service == "cloudformation" or (service == "ec2" and is_mutation(name))
            require(not ours, "UnsupportedOperation", f"{name} is not simulated.")
            raise NotMineError
        with self.account.lock:
            if params.get("DryRun") and name != "RunInstances":
                _require_named_resources(region, params)
                raise DryRunError
            result = answer(region, params)
            if service == "cloudformation":
                self.apply_faults()
            return wire.render(operation, result)

    def _check_permission(self, region: Region, action: str, params: Json) -> None:
        if any(fnmatch.fnmatchcase(action, p) or action.endswith(f":{p}") for p in self.denied):
            raise denial(action, "*")
        if self.operator_policy:
            require_operator(region, action, params)

    def _deliver(self, name: str) -> bool:
        """Hold the reply to a change if a test asked for that. False if it is to be lost."""
        if not is_mutation(name):
            return True
        with self.account.lock:
            self.mutations.append(name)
            lost = name == "RunInstances" and self.account.strikes_once("lost-reply")
            if hold := self.hold:
                hold.mutations_left -= 1
                if hold.mutations_left == 0:
                    hold.action = name
                else:
                    hold = None
        if hold:
            hold.reached.set()
            hold.released.wait(HOLD_SECONDS)
        return not lost


def _parse(request: Request, service: str) -> tuple[OperationModel, Json]:
    model, fields = wire.service_model(service), {}
    if model.protocol == "json":
        name = request.headers.get("x-amz-target", "").rpartition(".")[2]
    else:
        text = request.body.decode(errors="replace") or request.path.partition("?")[2]
        fields = wire.query_fields(text)
        name = fields.get("Action", "")
    message = f"The action {name[:80]} is not valid for this web service."
    require(name in model.operation_names, "InvalidAction", message)
    operation = model.operation_model(name)
    if model.protocol == "json":
        return operation, wire.parse_json(operation, request.body)
    return operation, wire.parse_query(operation, fields)


def _require_named_resources(region: Region, params: Json) -> None:
    """A dry run still fails on an id that does not exist."""
    id_keys = {kind.id_key for kind in KINDS.values()}
    for key, value in params.items():
        if key.removesuffix("s") in id_keys:
            for resource_id in value if isinstance(value, list) else [value]:
                if kind := kind_of(resource_id):
                    get(region, kind, resource_id)
