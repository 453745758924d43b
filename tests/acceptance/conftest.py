from functools import partial

import pytest

from tests.acceptance.memory import Cluster


@pytest.fixture
def make(tmp_path):
    """Makes a cluster in memory, given its size and perhaps its type."""
    return partial(Cluster, tmp_path)
