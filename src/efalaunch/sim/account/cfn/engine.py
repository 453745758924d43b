"""Brings a stack's resources into line with a template, or rolls back.

Each operation is over by the time its call returns. IAM policies change in place, as on AWS.
Any other resource whose properties change is deleted and made again.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from efalaunch.sim.account.cfn.providers import IN_PLACE, PROVIDERS, Build
from efalaunch.sim.account.cfn.template import Scope
from efalaunch.sim.account.errors import RefusalError
from efalaunch.sim.account.state import Region, now
from efalaunch.sim.account.wire import Json

#: What a template that is wrong can raise, on the way to a failed resource.
TEMPLATE_ERRORS = (RefusalError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Version:
    """What a stack is asked to be."""

    body: str
    template: Json
    parameters: dict[str, str]

    def scope(self, region: Region, stack: Json) -> Scope:
        """A fresh scope in which to evaluate it."""
        return Scope(region, stack, self.template, self.parameters)


class _ResourceError(Exception):
    """A resource failed, and its event says why."""


def record(
    stack: Json, status: str, resource: Json | None = None, reason: str | None = None
) -> None:
    """Add an event about a resource, or about the stack, whose status then changes."""
    if resource is None:
        stack.update(StackStatus=status, StackStatusReason=reason)
        resource = {
            "LogicalResourceId": stack["StackName"],
            "PhysicalResourceId": stack["StackId"],
            "ResourceType": "AWS::CloudFormation::Stack",
        }
    resource.update(ResourceStatus=status, ResourceStatusReason=reason, Timestamp=now())
    about = {key: stack[key] for key in ("StackId", "StackName")}
    stack["events"].insert(0, resource | about | {"EventId": str(uuid.uuid4())})


def changes(region: Region, stack: Json, version: Version) -> dict[str, str]:
    """`Add`, `Modify` or `Remove`, for each resource that would change."""
    scope, existing, result = version.scope(region, stack), stack["resources"], {}
    for name in scope.creation_order():
        if name not in existing:
            result[name] = "Add"
        elif _is_current(scope, name, existing[name]):
            scope.made[name] = existing[name]
        else:
            result[name] = "Modify"
            if _updates_in_place(scope, name, existing[name]):
                scope.made[name] = existing[name]
    return result | {name: "Remove" for name in existing if name not in scope.made | result}


def _is_current(scope: Scope, name: str, resource: Json) -> bool:
    declared = scope.template["Resources"][name]
    try:
        properties = scope.resolve(declared.get("Properties", {}))
    except TEMPLATE_ERRORS:
        return False
    return _spelled(properties) == _spelled(resource["properties"])


def _updates_in_place(scope: Scope, name: str, resource: Json) -> bool:
    """Whether it differs only in the property that its type can change without replacement."""
    declared = scope.template["Resources"][name]
    if declared["Type"] not in IN_PLACE or declared["Type"] != resource["ResourceType"]:
        return False
    try:
        properties = scope.resolve(declared.get("Properties", {}))
    except TEMPLATE_ERRORS:
        return False
    blank = {IN_PLACE[declared["Type"]][0]: None}
    return _spelled(properties | blank) == _spelled(resource["properties"] | blank)


def _spelled(value: object) -> object:
    """CloudFormation does not tell 22 from "22"."""
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return str(value).lower() if isinstance(value, bool) else str(value)


@contextmanager
def _as_cloudformation(region: Region) -> Iterator[None]:
    region.in_stack = True
    try:
        yield
    finally:
        region.in_stack = False


def deploy(region: Region, stack: Json, version: Version) -> None:
    """Create or update a stack."""
    previous: Version | None = stack["version"]
    verb = "UPDATE" if previous else "CREATE"
    record(stack, f"{verb}_IN_PROGRESS", reason="User Initiated")
    if previous:
        stack["LastUpdatedTime"] = now()
    with _as_cloudformation(region):
        try:
            _converge(region, stack, version)
            record(stack, f"{verb}_COMPLETE")
        except _ResourceError as error:
            rollback = "UPDATE_ROLLBACK" if previous else "ROLLBACK"
            record(stack, f"{rollback}_IN_PROGRESS", reason=str(error))
            try:
                if previous:
                    _converge(region, stack, previous)
                else:
                    _remove(stack, set(stack["resources"]))
                record(stack, f"{rollback}_COMPLETE")
            except _ResourceError as second:
                record(stack, f"{rollback}_FAILED", reason=str(second))


def delete(region: Region, stack: Json) -> None:
    """Delete a stack, stopping at the first resource that something else still uses."""
    record(stack, "DELETE_IN_PROGRESS", reason="User Initiated")
    with _as_cloudformation(region):
        try:
            _remove(stack, set(stack["resources"]))
            record(stack, "DELETE_COMPLETE")
            stack.update(DeletionTime=now(), Outputs=None)
        except _ResourceError as error:
            record(stack, "DELETE_FAILED", reason=str(error))


def _converge(region: Region, stack: Json, version: Version) -> None:
    scope, existing = version.scope(region, stack), stack["resources"]
    order = scope.creation_order()
    changed = changes(region, stack, version).keys() & existing.keys()
    current = version.scope(region, stack)
    current.made.update({name: existing[name] for name in existing.keys() - changed})
    updated = set()
    for name in order:
        if name in changed and _updates_in_place(current, name, existing[name]):
            current.made[name] = existing[name]
            updated.add(name)
    _remove(stack, changed - updated)
    for name in order:
        if name in updated:
            _update(region, stack, scope, name)
        scope.made[name] = existing.get(name) or _make(region, stack, scope, name)
    stack["resources"] = {name: existing[name] for name in order}
    try:
        outputs = [
            {
                "OutputKey": name,
                "OutputValue": scope.resolve(output["Value"]),
                "Description": output.get("Description"),
                "ExportName": scope.resolve(output.get("Export", {}).get("Name")),
            }
            for name, output in scope.active("Outputs").items()
        ]
    except TEMPLATE_ERRORS as error:
        raise _ResourceError(f"Template error in Outputs: {error}") from error
    stack.update(
        version=version,
        Outputs=outputs or None,
        Description=version.template.get("Description"),
        Parameters=[
            {"ParameterKey": k, "ParameterValue": v} for k, v in version.parameters.items()
        ],
    )


def _make(region: Region, stack: Json, scope: Scope, name: str) -> Json:
    declared = scope.template["Resources"][name]
    resource = {"LogicalResourceId": name, "ResourceType": declared["Type"]}
    record(stack, "CREATE_IN_PROGRESS", resource)
    suffix = region.account.new_id("name")[-12:].upper()
    build = Build(region, f"{stack['StackName']}-{name}-{suffix}", {})
    try:
        build.properties = resource["properties"] = scope.resolve(declared.get("Properties", {}))
        values = PROVIDERS[declared["Type"]](build)
    except TEMPLATE_ERRORS as error:
        for step in reversed(build.undo):
            with suppress(RefusalError):
                step()
        record(stack, "CREATE_FAILED", resource, str(error))
        raise _ResourceError(f"The following resource(s) failed to create: [{name}].") from error
    resource.update(PhysicalResourceId=values["Ref"], values=values, undo=build.undo)
    record(stack, "CREATE_COMPLETE", resource)
    stack["resources"][name] = resource
    return resource


def _update(region: Region, stack: Json, scope: Scope, name: str) -> None:
    resource = stack["resources"][name]
    key, update = IN_PLACE[resource["ResourceType"]]
    record(stack, "UPDATE_IN_PROGRESS", resource)
    wanted = scope.resolve(scope.template["Resources"][name]["Properties"]).get(key)
    update(
        Build(region, resource["PhysicalResourceId"], resource["properties"], resource["undo"]),
        wanted,
    )
    resource["properties"][key] = wanted
    record(stack, "UPDATE_COMPLETE", resource)


def _remove(stack: Json, names: set[str]) -> None:
    for name in [name for name in reversed(stack["resources"]) if name in names]:
        resource = stack["resources"][name]
        while resource["undo"]:
            try:
                resource["undo"][-1]()
            except RefusalError as error:
                if not error.code.endswith((".NotFound", ".Unknown")):
                    record(stack, "DELETE_FAILED", resource, str(error))
                    message = f"The following resource(s) failed to delete: [{name}]."
                    raise _ResourceError(message) from error
            resource["undo"].pop()
        record(stack, "DELETE_COMPLETE", stack["resources"].pop(name))
