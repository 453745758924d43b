"""Create, update and delete the stack from its packaged template, with no CDK and no Node.

These are an administrator's calls, and the only ones that the operator policy does not allow.
"""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from efalaunch.aws.errors import DENIED, error_code, error_message, translated
from efalaunch.aws.session import Aws
from efalaunch.aws.stack_plan import (
    InfraOptions,
    parts_removed,
    place_local_zones,
    plan_parameters,
    remedy_for,
)
from efalaunch.aws.stack_watch import dependants_of, failures_of, settle
from efalaunch.aws.stacks import StackState, check_format, describe_stack
from efalaunch.aws.zones import describe_zones
from efalaunch.errors import AwsError, EfalaunchError, UsageError
from efalaunch.model import stacks as names
from efalaunch.model.progress import Progress

Change = Literal["created", "updated", "unchanged"]

#: Such a stack cannot be updated, only deleted and made again.
_NEVER_CREATED = ("CREATE_FAILED", "REVIEW_IN_PROGRESS", "ROLLBACK_COMPLETE", "ROLLBACK_FAILED")
#: States that an update cannot start from, and the way out of each.
_STUCK = {
    "DELETE_FAILED": "Finish with `efalaunch infra destroy`, then deploy again.",
    "UPDATE_FAILED": f"Run `aws cloudformation rollback-stack --stack-name {names.STACK}`.",
    "UPDATE_ROLLBACK_FAILED": (
        f"Run `aws cloudformation continue-update-rollback --stack-name {names.STACK}`."
    ),
}
#: Answers to the SDK's repeat of a call whose first reply was lost, or to a race with a colleague.
_ALREADY_STARTED = ("AlreadyExistsException", "TokenAlreadyExistsException")
_SHOWN = 5


@dataclass(frozen=True)
class DeployPlan:
    """The parameters to deploy, over the stack that is there."""

    parameters: Mapping[str, str]
    existing: StackState | None

    @property
    def deployed(self) -> Mapping[str, str]:
        """The parameters of the working stack; empty if there is none."""
        return self.existing.parameters if self.existing and self.existing.usable else {}


def template_body() -> str:
    """The packaged template, without the spaces that would count against its size limit."""
    text = files("efalaunch.aws").joinpath("templates", f"{names.STACK}.json").read_text("utf-8")
    return json.dumps(json.loads(text), separators=(",", ":"))


def plan_deploy(aws: Aws, options: InfraOptions, progress: Progress) -> DeployPlan:
    """Work out a deployment, and refuse one that cannot or must not go ahead. Changes nothing."""
    state = _our_idle_stack(aws, progress)
    if state and state.status in _STUCK:
        raise _failed(aws, state, _STUCK[state.status])
    deployed = state.parameters if state and state.status not in _NEVER_CREATED else {}
    zones = describe_zones(aws)
    regular = names.regular_zones(aws.region, (zone.name for zone in zones if zone.available))
    parameters = plan_parameters(options, regular, deployed)
    parameters |= place_local_zones(
        options.local_zones, zones, deployed, aws.region, aws.options.profile
    )
    if state and (removed := parts_removed(deployed, parameters)):
        _refuse_while_used(aws, state, f"remove {' and '.join(removed)}")
    return DeployPlan(parameters, state)


def deploy(aws: Aws, plan: DeployPlan, progress: Progress) -> tuple[Change, StackState]:
    """Carry a plan out, and return once the stack is complete."""
    if plan.existing and not plan.deployed:
        progress.note(f"The stack from an earlier attempt is {plan.existing.status}.")
        destroy(aws, plan.existing, progress)
    progress.phase("Updating the stack" if plan.deployed else "Creating the stack")
    change = _submit(aws, plan)
    state = _follow(aws, names.STACK, progress)
    if state is None:
        raise AwsError(f"The {names.STACK} stack was deleted meanwhile.", "Deploy it again.")
    if change != "unchanged" and state.status not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        raise _failed(aws, state, _STUCK.get(state.status, "Then deploy again."))
    if any(state.parameters.get(key, "") != value for key, value in plan.parameters.items()):
        raise AwsError(
            f"Someone else deployed the {names.STACK} stack at the same time, with other options.",
            "See `efalaunch infra status`, then deploy again.",
        )
    if change == "updated":
        # An update counts as complete even if it could not delete what it no longer needs.
        for failure in failures_of(aws, state):
            if failure.status == "DELETE_FAILED":
                progress.warn(f"{failure.resource} is left and may be billed: {failure.reason}")
    return change, state


def plan_destroy(aws: Aws, progress: Progress) -> StackState | None:
    """The stack to delete, if there is one. Refuses while anything uses it."""
    state = _our_idle_stack(aws, progress)
    if state:
        _refuse_while_used(aws, state, "destroy the infrastructure")
    return state


def destroy(aws: Aws, state: StackState, progress: Progress) -> None:
    """Delete the stack, and return once it is gone."""
    progress.phase("Deleting the stack")
    with _administering("deleting"):
        aws.cloudformation.delete_stack(StackName=state.id)
    if left := _follow(aws, state.id, progress):
        raise _failed(aws, left, "Then run the same command again.")


def _our_idle_stack(aws: Aws, progress: Progress) -> StackState | None:
    state = describe_stack(aws)
    if state and state.busy:
        progress.phase(f"Waiting for the stack, which is {state.status}")
        state = settle(aws, state.id)
    if state is None:
        return None
    check_format(state.outputs)
    if (
        state.status != "REVIEW_IN_PROGRESS"
        and names.ZONE_PARAMETER.format(1) not in state.parameters
    ):
        raise UsageError(
            f"{aws.region} has a stack named {names.STACK} that efalaunch did not make.",
            "Use another region, or give `up` your own --subnet and --security-group.",
        )
    return state


def _submit(aws: Aws, plan: DeployPlan) -> Change:
    request: dict[str, Any] = {
        "StackName": names.STACK,
        "TemplateBody": template_body(),
        "Parameters": [
            {"ParameterKey": key, "ParameterValue": value} for key, value in plan.parameters.items()
        ],
        "Capabilities": ["CAPABILITY_IAM"],
        "ClientRequestToken": f"efalaunch-{uuid.uuid4()}",
    }
    try:
        with _administering("deploying"):
            if plan.deployed:
                aws.cloudformation.update_stack(**request)
            else:
                aws.cloudformation.create_stack(**request)
    except UsageError as error:
        if "No updates are to be performed" in error_message(error):
            return "unchanged"
        if error_code(error) not in _ALREADY_STARTED:
            raise
    return "updated" if plan.deployed else "created"


@contextmanager
def _administering(verb: str) -> Iterator[None]:
    try:
        with translated(f"{verb} the {names.STACK} stack"):
            yield
    except UsageError as error:
        if error_code(error) not in DENIED:
            raise
        raise UsageError(
            error.message, "Use an administrator's credentials: the operator policy is not enough."
        ) from error


def _follow(aws: Aws, name_or_id: str, progress: Progress) -> StackState | None:
    try:
        return settle(aws, name_or_id)
    except KeyboardInterrupt:
        progress.warn("CloudFormation goes on without us; see `efalaunch infra status`.")
        raise


def _failed(aws: Aws, state: StackState, next_step: str) -> EfalaunchError:
    try:
        failures = failures_of(aws, state)
    except EfalaunchError as error:
        return AwsError(f"The {names.STACK} stack is {state.status}. {error.message}", next_step)
    causes = "".join(f"\n  {f.resource}: {f.reason}" for f in failures[:_SHOWN])
    remedy = remedy_for(failures) or "Put that right."
    return AwsError(f"The {names.STACK} stack is {state.status}.{causes}", f"{remedy} {next_step}")


def _refuse_while_used(aws: Aws, state: StackState, action: str) -> None:
    if users := dependants_of(aws, state):
        more = f" and {len(users) - _SHOWN} more" if len(users) > _SHOWN else ""
        raise UsageError(
            f"Cannot {action} while the stack is in use by {', '.join(users[:_SHOWN])}{more}.",
            f"Remove each cluster with `{aws.options.command('down', 'NAME')}`, and any other "
            "instance yourself.",
        )
