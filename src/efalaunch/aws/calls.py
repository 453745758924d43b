"""Habits that many EC2 calls share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from efalaunch.aws.errors import error_code, outcome_unknown, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError

Result = TypeVar("Result")

#: How long a new id may be unknown to the rest of EC2.
LAG_SECONDS = 60
#: How long a denial may only mean that IAM cannot see a new id's tags yet.
_DENIAL_SECONDS = 30


def filters(conditions: Mapping[str, str | Iterable[str]]) -> list[Any]:
    """EC2's form of 'each name has one of its values'."""
    return [
        {"Name": name, "Values": [values] if isinstance(values, str) else list(values)}
        for name, values in conditions.items()
    ]


def tags_of(item: Mapping[str, Any]) -> dict[str, str]:
    """The tags of anything that EC2 describes."""
    return {t["Key"]: t.get("Value", "") for t in item.get("Tags") or item.get("TagSet") or ()}


def tag_specifications(tags: Mapping[str, str], *resource_types: str) -> list[Any]:
    """Tags that are applied in the same step that makes the resource."""
    return [
        {"ResourceType": kind, "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
        for kind in resource_types
    ]


def batches(items: Sequence[str], size: int) -> Iterator[list[str]]:
    """For calls that take a limited number of ids."""
    for start in range(0, len(items), size):
        yield list(items[start : start + size])


def despite_lag(
    aws: Aws, activity: str, subject_id: str, codes: Collection[str], call: Callable[[], Result]
) -> Result:
    """Repeat a call for as long as these codes may only mean that EC2 has not caught up."""
    # A policy that asks for our tag denies a call on something whose tags it cannot see yet.
    new = any(subject_id in made.ids for made in list(aws.made.values()))
    trust_denial_at = aws.clock.monotonic() + (_DENIAL_SECONDS if new else 0)
    with translated(activity):
        for _ in aws.clock.tries(LAG_SECONDS):
            try:
                return call()
            except aws.ec2.exceptions.ClientError as error:
                code, early = error_code(error), aws.clock.monotonic() < trust_denial_at
                if code not in codes and not (early and code == "UnauthorizedOperation"):
                    raise
                last = error
        raise last


@contextmanager
def making(aws: Aws, cluster_id: str, activity: str) -> Iterator[None]:
    """Surround a call that makes something, and count it as unanswered unless AWS answers."""
    made = aws.made[cluster_id]
    made.unanswered += 1
    try:
        with translated(activity):
            yield
    except EfalaunchError as error:
        if not outcome_unknown(error):
            made.unanswered -= 1
        raise
    made.unanswered -= 1
