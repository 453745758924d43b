"""A simulated account in which the Python functions run in this process."""

import pytest

from efalaunch.api import account as accounts
from tests.cluster.launching import simulated_account

SMALL = "g4dn.8xlarge"
QUICK = {"level": "quick", "python": "none"}


@pytest.fixture(scope="module")
def shared_account():
    with simulated_account() as account:
        yield account


@pytest.fixture
def account(shared_account, monkeypatch, tmp_path):
    for name, value in shared_account.sim.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(accounts, "Aws", lambda _: shared_account.aws)
    yield shared_account
    shared_account.sim.enforce_operator_policy(False)
    shared_account.reset()
    assert shared_account.alive() == []


def reserve(account, count):
    return account.ec2.create_capacity_reservation(
        InstanceType=SMALL,
        InstancePlatform="Linux/UNIX",
        AvailabilityZone=account.sim.outputs()["Zone2"],
        InstanceCount=count,
        InstanceMatchCriteria="targeted",
    )["CapacityReservation"]["CapacityReservationId"]
