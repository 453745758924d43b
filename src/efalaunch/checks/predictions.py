"""Checks that only predict whether jobs can work, and so yield to tests that show that they do.

Damage, such as an Xid or an ECC error, is not here: a fast test does not disprove it. Nor is a
count of devices, or a harmful setting, which our own jobs may have overridden.
"""

from efalaunch.checks.catalog import disks, efa, host, network, nvlink, software

#: Findings that the tests overrule, where no one node is blamed for them.
PREDICTIONS = frozenset(
    {
        "fabric-manager",
        "fabric-manager-starting",
        "gpu-mig",
        "no-efa-provider",
        "plugin-missing",
        "mpirun-missing",
    }
)
#: Checks whose question the tests answer, where the check itself could not.
ANSWERED_BY_TESTS = (
    nvlink.FABRIC_MANAGER,
    efa.PROVIDER,
    efa.GPUDIRECT,
    software.TOOLS,
    host.MEMLOCK,
    disks.TMP,
    disks.SHM,
    network.INTERFACE,
)
