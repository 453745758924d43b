"""The simulator's conda. tests/real/test_conda.py compares its words with the real one's."""

from tests.sim import nodes
from tests.sim.nodes import OLD

rig = nodes.rig


def test_conda_honours_channel_priority_and_needs_a_route(rig):
    box = rig.boot(image=OLD)
    create = "$R/opt/conda/bin/conda create -y -p env -c s3://aws-ml-conda -c pytorch "

    def origin(arguments):
        listing = box.run(f"{create}{arguments} && $R/opt/conda/bin/conda list -p env")
        return listing.out.split()[-1] if listing.code == 0 else listing.err.split()[0]

    assert origin("pytorch=1.13.1") == "pytorch"
    assert origin("pytorch=1.13.1 --strict-channel-priority") == "s3://aws-ml-conda"
    assert origin("'pytorch=1.13.1=aws*'") == "s3://aws-ml-conda"
    assert origin("pytorch=2.5 --strict-channel-priority") == "UnsatisfiableError:"
    assert origin("pytorch=9") == "PackagesNotFoundError:"
    rig.cloud.offline.add(box.id)
    assert origin("pytorch") == "CondaHTTPError:"
