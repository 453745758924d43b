"""`verify`: test a running cluster, and leave it as it was."""

import os
from collections.abc import Sequence
from contextlib import closing

from efalaunch.acceptance.evidence import Evidence, now
from efalaunch.acceptance.journal import Journal
from efalaunch.api import running
from efalaunch.api.results import Result
from efalaunch.api.variables import with_variables
from efalaunch.jobs.runner import Runner
from efalaunch.model.cluster import Node
from efalaunch.model.endpoints import stand_in
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import AccessOptions, AwsOptions, TargetOptions, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell
from efalaunch.ssh.hosts import open_hosts, read_hosts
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
    tests, target = tests or VerifyOptions(), target or TargetOptions()
    access, progress = with_variables(access or AccessOptions()), progress or Progress()
    evidence = running.new_evidence(tests, "standard")
    if target.hosts is None and not target.slurm:
        return _ours(name, evidence, tests, access, with_variables(aws or AwsOptions()), progress)
    require(name is None, "A cluster's name cannot go with --hosts or --slurm.", "Give only one.")
    evidence.hardware = known_hardware(target.type) if target.type else None
    # No call goes to AWS, but hosts in a simulated account must not be reported as real.
    variables = ("AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL")
    evidence.endpoint = stand_in(next(filter(None, map(os.environ.get, variables)), ""))
    nodes = read_hosts(target.hosts) if target.hosts else []
    if target.slurm:
        from efalaunch.api.slurm import verify_slurm

        return verify_slurm(target.partition, nodes, evidence, tests, progress)
    with (
        closing(open_hosts(nodes, access, progress)) as shell,
        running.journal_for(evidence, tests, "hosts", progress) as journal,
    ):
        _test(shell, nodes, journal, tests)
        return Result(running.finish(journal), journal.folder)


def _test(shell: Shell, nodes: Sequence[Node], journal: Journal, tests: VerifyOptions) -> None:
    running.clear(running.run_tests(Runner(shell, tests.environment), journal, tests, nodes))


def _ours(
    name: str | None,
    evidence: Evidence,
    tests: VerifyOptions,
    access: AccessOptions,
    aws_options: AwsOptions,
    progress: Progress,
) -> Result:
    # Imported here, so that testing someone else's hosts needs nothing of AWS.
    from efalaunch.api.ours import introduce
    from efalaunch.aws.session import Aws
    from efalaunch.cluster.connect.access import open_cluster
    from efalaunch.cluster.lifecycle.inventory import find_cluster, hardware_of

    aws = Aws(aws_options)
    cluster = find_cluster(aws, name)
    evidence.hardware = hardware_of(aws, cluster)
    if (missing := cluster.count - len(cluster.nodes)) > 0:
        summary = f"{missing} of the cluster's {plural(cluster.count, 'node')} no longer exist."
        remedy = "Launch it again. To test what is left, use --hosts."
        evidence.notes.append(
            Finding(
                id="nodes-missing",
                severity="error",
                summary=summary,
                remedy=remedy,
                action="replace",
            )
        )
    with running.journal_for(evidence, tests, cluster.name, progress) as journal:
        journal.billing(cluster.hourly_usd, now())
        cluster = introduce(aws, cluster, journal)
        with closing(open_cluster(aws, cluster, access, journal)) as shell:
            _test(shell, cluster.nodes, journal, tests)
        record = running.finish(journal, aws_options, launched=False)
        return Result(record, journal.folder, cluster)
