"""What is made of EC2's word, and the verdicts that are kept in tags."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from efalaunch.aws.clock import Clock
from efalaunch.aws.status import status_from
from efalaunch.cluster.lifecycle.verdicts import next_verdict, parse_verdict, write_verdicts
from efalaunch.model.health import LastVerdict
from efalaunch.model.options import AwsOptions
from efalaunch.monitor.ec2_findings import judge_cluster, judge_status

NOW = datetime(2030, 1, 1, tzinfo=UTC)
IMPAIRED = {"Status": "impaired", "Details": [{"Status": "failed", "ImpairedSince": NOW}]}


def event(code, hours, description="Maintenance"):
    start = NOW + timedelta(hours=hours)
    return {"Events": [{"Code": code, "Description": description, "NotBefore": start}]}


@pytest.mark.parametrize(
    ("item", "found"),
    [
        ({"SystemStatus": {"Status": "initializing"}, "ApplicationStatus": IMPAIRED}, []),
        ({"InstanceStatus": {"Status": "insufficient-data"}}, []),
        ({"SystemStatus": IMPAIRED}, [("status-impaired", "error")]),
        ({"AttachedEbsStatus": IMPAIRED}, [("status-impaired", "error")]),
        ({"PerformanceStatus": {"Status": "impaired"}}, [("status-impaired", "error")]),
        ({"InstanceStatus": IMPAIRED}, [("status-impaired", "warning")]),
        (event("instance-retirement", 300), [("scheduled-event", "error")]),
        (event("system-reboot", 25), [("scheduled-event", "warning")]),
        (event("system-reboot", 23), [("scheduled-event", "error")]),
        (event("something-new", 1), [("scheduled-event", "warning")]),
        (event("instance-stop", -5, "[Completed] The instance is running on degraded"), []),
        (event("system-reboot", 5, "[Canceled] Scheduled reboot"), []),
    ],
)
def test_status_checks_and_events(item, found):
    findings = list(judge_status("node-0", status_from(item), NOW))
    assert [(f.id, f.severity) for f in findings] == found
    assert all(f.blames == (f.severity == "error") for f in findings)


@pytest.mark.parametrize(
    ("count", "hours", "found"),
    [
        (1, 25, [("block-ending", "info")]),
        (1, 23, [("block-ending", "warning")]),
        (2, None, [("nodes-missing", "error")]),
    ],
)
def test_the_cluster_as_a_whole(count, hours, found):
    ends = NOW + timedelta(hours=hours) if hours else None
    cluster = SimpleNamespace(name="train", nodes=["node-0"], count=count, ends_at=ends)
    assert [(f.id, f.severity) for f in judge_cluster(cluster, NOW, AwsOptions())] == found


@pytest.mark.parametrize(
    "value",
    ["", "good", "2 good 2030-01-01T00:00:00Z", "1 fine 2030-01-01T00:00:00Z", "1 good yesterday"],
)
def test_an_edited_or_later_tag_is_unknown(value):
    assert parse_verdict(value) == LastVerdict()


def verdict(text):
    health, *causes = text.split()
    return LastVerdict(health, tuple(causes))


@pytest.mark.parametrize(
    ("kept", "found", "then"),
    [
        ("good", "unknown", "unknown"),
        ("bad seen", "good", "good"),
        ("bad seen", "unknown", "bad seen"),
        ("bad unseen", "good", "bad unseen"),
        ("bad unseen", "bad seen", "bad seen unseen"),
        ("bad seen unseen", "good", "bad unseen"),
    ],
)
def test_a_cause_stands_until_it_is_disproved(kept, found, then):
    assert next_verdict(verdict(kept), verdict(found), "seen".__eq__) == verdict(then)


def test_only_changes_are_written_and_alike_ones_together():
    calls = []
    aws = SimpleNamespace(
        clock=Clock(), ec2=SimpleNamespace(create_tags=lambda **r: calls.append(r))
    )
    found = {f"i-{n}": verdict("good" if n % 10 else "bad gpu-xid") for n in range(150)}
    assert write_verdicts(aws, dict.fromkeys(found, LastVerdict()), found, lambda *_: True) == []
    assert [len(call["Resources"]) for call in calls] == [15, 135]
    kept = {id: parse_verdict(c["Tags"][0]["Value"]) for c in calls for id in c["Resources"]}
    assert (kept["i-0"].causes, kept["i-0"].since is None) == (("gpu-xid",), False)
    write_verdicts(aws, kept, found, lambda *_: True)
    assert len(calls) == 2


def test_a_denial_is_a_warning():
    def deny(**_):
        raise ClientError({"Error": {"Code": "UnauthorizedOperation"}}, "CreateTags")

    aws = SimpleNamespace(clock=Clock(), ec2=SimpleNamespace(create_tags=deny))
    (finding,) = write_verdicts(aws, {"i": LastVerdict()}, {"i": verdict("good")}, lambda *_: True)
    assert (finding.id, finding.severity, finding.unproven) == ("health-not-kept", "warning", False)
