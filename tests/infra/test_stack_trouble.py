"""Failures that only real CloudFormation has, played from its documented answers."""

from datetime import UTC, datetime

import pytest
from botocore.stub import Stubber

from efalaunch.aws import stack_deploy
from efalaunch.aws.clock import Clock
from efalaunch.aws.session import Aws
from efalaunch.aws.stack_deploy import DeployPlan
from efalaunch.aws.stack_plan import InfraOptions, plan_parameters
from efalaunch.aws.stack_watch import WAIT_SECONDS
from efalaunch.aws.stacks import StackState, read_stacks
from efalaunch.errors import AwsError, UsageError
from efalaunch.model.options import AwsOptions
from efalaunch.model.progress import Progress

ID = "arn:aws:cloudformation:us-east-1:123456789012:stack/efalaunch/1"
WHEN = datetime(2026, 1, 1, tzinfo=UTC)
PARAMETERS = plan_parameters(InfraOptions(), ["us-east-1a"], {})
CREATE = DeployPlan(PARAMETERS, None)
UPDATE = DeployPlan(PARAMETERS, StackState(ID, "CREATE_COMPLETE", "", PARAMETERS, {}))


class HastyClock(Clock):
    """Each pause lasts a quarter of the deadline, and takes no time."""

    elapsed = 0.0

    def monotonic(self):
        return self.elapsed

    def sleep(self, seconds):
        self.elapsed += WAIT_SECONDS / 4


class Warnings(Progress):
    def __init__(self):
        self.said = []

    def warn(self, text):
        self.said.append(text)


class Script(Stubber):
    """CloudFormation's answers, in order."""

    def status(self, *statuses, parameters=PARAMETERS):
        listed = [{"ParameterKey": k, "ParameterValue": v} for k, v in parameters.items()]
        for status in statuses:
            stack = {"StackId": ID, "StackName": "efalaunch", "CreationTime": WHEN}
            stack |= {"StackStatus": status, "Parameters": listed}
            self.add_response("describe_stacks", {"Stacks": [stack]})

    def events(self, *oldest_first):
        events = [
            {
                "StackId": ID,
                "StackName": "efalaunch",
                "EventId": "e",
                "Timestamp": WHEN,
                "LogicalResourceId": resource or "efalaunch",
                "ResourceType": "AWS::EC2::VPC" if resource else "AWS::CloudFormation::Stack",
                "ResourceStatus": status,
                "ResourceStatusReason": reason,
            }
            for resource, status, reason in reversed(oldest_first)
        ]
        self.add_response("describe_stack_events", {"StackEvents": events})


@pytest.fixture(scope="module")
def aws():
    return Aws(AwsOptions(region="us-east-1"), HastyClock())


@pytest.fixture
def script(aws):
    with Script(aws.cloudformation) as answers:
        yield answers
        answers.assert_no_pending_responses()


def test_a_rollback_is_explained_by_its_first_cause(aws, script):
    script.add_response("create_stack", {})
    script.status("CREATE_IN_PROGRESS", "ROLLBACK_IN_PROGRESS", "ROLLBACK_COMPLETE")
    script.events(
        (None, "CREATE_IN_PROGRESS", "User Initiated"),
        ("Vpc", "CREATE_FAILED", "The maximum number of VPCs has been reached.\x1b[2J"),
        ("NodeRole", "CREATE_FAILED", "Resource creation cancelled"),
        (None, "ROLLBACK_IN_PROGRESS", "The following resource(s) failed to create: [Vpc]."),
        (None, "ROLLBACK_COMPLETE", ""),
    )
    with pytest.raises(AwsError, match=r"(?s)ROLLBACK_COMPLETE.*Vpc: The maximum.*quota") as caught:
        stack_deploy.deploy(aws, CREATE, Progress())
    assert "NodeRole" not in str(caught.value)
    assert "\x1b" not in str(caught.value)


def test_a_failed_update_is_not_blamed_on_an_earlier_failure(aws, script):
    script.add_response("update_stack", {})
    script.status("UPDATE_ROLLBACK_COMPLETE")
    script.events(
        ("Earlier", "CREATE_FAILED", "not authorized"),
        (None, "UPDATE_IN_PROGRESS", "User Initiated"),
        ("NatAddress", "CREATE_FAILED", "The maximum number of addresses has been reached."),
    )
    with pytest.raises(AwsError, match="Release an Elastic IP") as caught:
        stack_deploy.deploy(aws, UPDATE, Progress())
    assert "Earlier" not in str(caught.value)


def test_a_stack_that_never_came_up_is_deleted_and_made_again(aws, script):
    script.add_response("delete_stack", {}, {"StackName": ID})
    script.status("DELETE_IN_PROGRESS", "DELETE_COMPLETE")
    script.add_response("create_stack", {})
    script.status("CREATE_COMPLETE")
    plan = DeployPlan(PARAMETERS, StackState(ID, "ROLLBACK_COMPLETE", "", PARAMETERS, {}))
    assert stack_deploy.deploy(aws, plan, Progress())[0] == "created"


def test_a_gateway_that_an_update_left_behind_is_reported(aws, script):
    script.add_response("update_stack", {})
    script.status("UPDATE_COMPLETE_CLEANUP_IN_PROGRESS", "UPDATE_COMPLETE")
    script.events((None, "UPDATE_IN_PROGRESS", ""), ("NatGateway", "DELETE_FAILED", "Denied."))
    progress = Warnings()
    stack_deploy.deploy(aws, UPDATE, progress)
    assert progress.said == ["NatGateway is left and may be billed: Denied."]


def test_waiting_has_a_deadline(aws, script):
    script.add_response("create_stack", {})
    script.status(*["CREATE_IN_PROGRESS"] * 5)
    with pytest.raises(AwsError, match="still working"):
        stack_deploy.deploy(aws, CREATE, Progress())


def test_a_creation_whose_reply_was_lost_is_followed(aws, script):
    script.add_client_error("create_stack", "AlreadyExistsException")
    script.status("CREATE_COMPLETE")
    assert stack_deploy.deploy(aws, CREATE, Progress())[0] == "created"


def test_losing_a_race_to_other_options_is_not_success(aws, script):
    script.add_client_error("create_stack", "AlreadyExistsException")
    script.status("CREATE_COMPLETE", parameters={**PARAMETERS, "Nat": "true"})
    with pytest.raises(AwsError, match="at the same time"):
        stack_deploy.deploy(aws, CREATE, Progress())


def test_an_operator_is_told_to_use_other_credentials(aws, script):
    script.add_client_error("create_stack", "AccessDenied", "not authorized")
    with pytest.raises(UsageError, match="administrator"):
        stack_deploy.deploy(aws, CREATE, Progress())


def test_a_failed_deletion_says_what_holds_it(aws, script):
    script.add_response("delete_stack", {})
    script.status("DELETE_FAILED")
    script.events(
        ("OperatorPolicy", "DELETE_FAILED", "Cannot delete a policy attached to entities")
    )
    with pytest.raises(AwsError, match="Detach the operator policy"):
        stack_deploy.destroy(aws, UPDATE.existing, Progress())


def test_a_stuck_stack_gets_the_command_that_frees_it(aws, script):
    script.status("UPDATE_ROLLBACK_IN_PROGRESS", "UPDATE_ROLLBACK_FAILED")
    script.add_client_error("describe_stack_events", "AccessDenied")
    with pytest.raises(AwsError, match="continue-update-rollback"):
        stack_deploy.plan_deploy(aws, InfraOptions(), Progress())


def test_someone_elses_stack_of_the_same_name_is_not_destroyed(aws, script):
    script.status("CREATE_COMPLETE", parameters={})
    with pytest.raises(UsageError, match="did not make"):
        stack_deploy.plan_destroy(aws, Progress())


@pytest.mark.parametrize(
    ("status", "words"), [("CREATE_IN_PROGRESS", "Wait"), ("ROLLBACK_COMPLETE", "infra deploy")]
)
def test_nothing_is_launched_into_an_unfinished_stack(aws, script, status, words):
    script.status(status)
    with pytest.raises(UsageError, match=f"{status}.*{words}"):
        read_stacks(aws)
