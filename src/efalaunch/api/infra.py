"""`infra deploy`, `infra status` and `infra destroy`: the long-lived stack."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.aws import stack_deploy
from efalaunch.aws.stack_plan import Failure, InfraOptions, is_on, parts_removed, remedy_for
from efalaunch.aws.stack_watch import failures_of
from efalaunch.aws.stacks import StackState, describe_stack, parse_outputs
from efalaunch.model.options import AwsOptions
from efalaunch.model.progress import Progress
from efalaunch.model.stacks import NAT_PARAMETER, STACK

#: Takes a question about a change that costs or destroys, and raises to call it off.
Approval = Callable[[str], None]


@dataclass(frozen=True)
class Infra:
    """The stack in one region."""

    region: str
    #: None if it is not deployed.
    state: StackState | None
    #: Why its last deployment failed.
    failures: tuple[Failure, ...] = ()
    #: What `infra_deploy` did: created, updated or unchanged.
    change: str | None = None

    @property
    def deployed(self) -> bool:
        """Whether a launch can use it."""
        return bool(self.state and self.state.usable)

    @property
    def remedy(self) -> str:
        """What to do about the failures."""
        return remedy_for(self.failures)

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        state = self.state
        return {
            "stack": STACK,
            "region": self.region,
            "deployed": self.deployed,
            "status": state.status if state else None,
            "parameters": dict(state.parameters) if state else {},
            "failures": [asdict(failure) for failure in self.failures],
            **(asdict(parse_outputs(state.outputs)) if state and state.usable else {}),
            **({"change": self.change} if self.change else {}),
        }


@dataclass(frozen=True)
class InfraDestroyed:
    """What `infra_destroy` did."""

    region: str
    #: False if there was no stack.
    destroyed: bool

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {"stack": STACK, **asdict(self)}


def infra_deploy(
    *,
    nat: bool | None = None,
    connect_endpoint: bool | None = None,
    vpc_cidr: str | None = None,
    private_cidr: str | None = None,
    gateway_zone: str | None = None,
    local_zone: Sequence[str] = (),
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Infra:
    """Create or update the stack. An option that is left out keeps its deployed value."""
    options = InfraOptions(
        nat=nat,
        connect_endpoint=connect_endpoint,
        vpc_cidr=vpc_cidr,
        private_cidr=private_cidr,
        gateway_zone=gateway_zone,
        local_zones=tuple(local_zone),
    )
    account, progress = open_account(aws), progress or Progress()
    plan = stack_deploy.plan_deploy(account, options, progress)
    if approve and nat and not is_on(plan.deployed, NAT_PARAMETER):
        approve(f"Add a NAT gateway in {account.region}, billed by the hour even while idle?")
    if approve and (removed := parts_removed(plan.deployed, plan.parameters)):
        approve(f"Remove {' and '.join(removed)} from {account.region}?")
    change, state = stack_deploy.deploy(account, plan, progress)
    return Infra(account.region, state, change=change)


def infra_status(*, aws: AwsOptions | None = None) -> Infra:
    """Show the stack, or why its last deployment failed."""
    account = open_account(aws)
    state = describe_stack(account)
    if state and ("ROLLBACK" in state.status or "FAILED" in state.status):
        return Infra(account.region, state, tuple(failures_of(account, state)))
    return Infra(account.region, state)


def infra_destroy(
    *,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> InfraDestroyed:
    """Delete the stack. Refused while any cluster uses it."""
    account, progress = open_account(aws), progress or Progress()
    state = stack_deploy.plan_destroy(account, progress)
    if state:
        if approve:
            approve(f"Delete the {STACK} stack, with its VPC and IAM, from {account.region}?")
        stack_deploy.destroy(account, state, progress)
    return InfraDestroyed(account.region, state is not None)
