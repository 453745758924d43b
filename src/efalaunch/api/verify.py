"""`verify`: test a running cluster, and leave it as it was."""

import os
from contextlib import closing

from efalaunch.acceptance.stages import longest_seconds
from efalaunch.acceptance.store.evidence import now
from efalaunch.api import runs
from efalaunch.api.results import Result
from efalaunch.api.variables import with_variables
from efalaunch.backends.backend import Backend
from efalaunch.backends.hosts import HostsBackend
from efalaunch.model.endpoints import stand_in
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import AccessOptions, AwsOptions, TargetOptions, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.ssh.hosts import read_hosts
from efalaunch.util.text import plural


def verify(
    name: str | None = None,
    tests: VerifyOptions | None = None,
    *,
    target: TargetOptions | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Result:
    """Test our cluster of this name (or our only one), or else the hosts that `target` gives."""
    target, progress = target or TargetOptions(), progress or Progress()
    access = with_variables(access or AccessOptions())
    setup = runs.set_up(tests or VerifyOptions(), "standard")
    if target.hosts is None and not target.slurm:
        return _verify_ours(name, setup, access, with_variables(aws or AwsOptions()), progress)
    require(name is None, "A cluster's name cannot go with --hosts or --slurm.", "Give only one.")
    setup.evidence.hardware = known_hardware(target.type) if target.type else None
    # No call goes to AWS, but hosts in a simulated account must not be reported as real.
    variables = ("AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL")
    setup.evidence.endpoint = stand_in(next(filter(None, map(os.environ.get, variables)), ""))
    runs.check_baseline(setup)
    with (
        closing(_backend_for(target, setup, access, progress)) as backend,
        runs.run_folder(setup, backend.label, progress) as reporter,
    ):
        runs.run_tests(setup.plan, backend, reporter).clear()
        return Result(runs.finish(reporter, backend), reporter.journal.folder)


def _backend_for(
    target: TargetOptions, setup: runs.Setup, access: AccessOptions, progress: Progress
) -> Backend:
    nodes = read_hosts(target.hosts) if target.hosts else []
    if target.slurm:
        from efalaunch.backends.slurm import SlurmBackend

        return SlurmBackend(target.partition, nodes, longest_seconds(setup.plan), progress)
    return HostsBackend(nodes, access, progress)


def _verify_ours(
    name: str | None,
    setup: runs.Setup,
    access: AccessOptions,
    aws_options: AwsOptions,
    progress: Progress,
) -> Result:
    # Imported here, so that testing someone else's hosts needs nothing of AWS.
    from efalaunch.aws.session import Aws
    from efalaunch.backends.ec2 import Ec2Backend
    from efalaunch.cluster.lifecycle.inventory import find_cluster, hardware_of

    aws, evidence = Aws(aws_options), setup.evidence
    cluster = find_cluster(aws, name, changing=setup.plan.options.force)
    evidence.hardware, evidence.endpoint = hardware_of(aws, cluster), aws.endpoint
    evidence.cluster, evidence.cluster_state = cluster.name, "running"
    runs.check_baseline(setup)
    if (missing := cluster.count - len(cluster.nodes)) > 0:
        evidence.findings.append(
            Finding(
                id="nodes-missing",
                severity="error",
                summary=f"{missing} of the cluster's {plural(cluster.count, 'node')} no longer "
                "exist.",
                remedy="Launch it again. To test what is left, use --hosts.",
                action="replace",
            )
        )
    with runs.run_folder(setup, cluster.name, progress) as reporter:
        journal = reporter.journal
        journal.billing(cluster.hourly_usd, now())
        backend = Ec2Backend(aws, cluster, access, journal, topology=setup.plan.thorough)
        with closing(backend):
            runs.run_tests(setup.plan, backend, reporter).clear()
        record = runs.finish(reporter, backend, aws_options, launched=False)
        return Result(record, journal.folder, backend.cluster)
