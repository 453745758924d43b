"""`verify`: test a running cluster, and leave it as it was."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from efalaunch.acceptance.stages import longest_seconds
from efalaunch.acceptance.store.evidence import now
from efalaunch.api import runs
from efalaunch.api.results import Result
from efalaunch.api.variables import with_variables
from efalaunch.backends.backend import Backend
from efalaunch.backends.hosts import HostsBackend
from efalaunch.backends.subset import Subset, only_some
from efalaunch.cluster.connect.commands import NodeChoice, pick_nodes
from efalaunch.model.cluster import Node
from efalaunch.model.endpoints import stand_in
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import AccessOptions, AwsOptions, TargetOptions, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.ssh.hosts import read_hosts


def verify(
    name: str | None = None,
    tests: VerifyOptions | None = None,
    *,
    node: NodeChoice | None = None,
    target: TargetOptions | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Result:
    """Test our cluster of this name (or our only one), or else the hosts that `target` gives.

    With `node`, the verdict is about those nodes alone.
    """
    target, progress = target or TargetOptions(), progress or Progress()
    access = with_variables(access or AccessOptions())
    setup = runs.set_up(tests or VerifyOptions(), "standard")
    if target.kubernetes:
        from efalaunch.api.kubernetes import verify_kubernetes

        require(
            name is None and node is None,
            "A cluster's name and --node cannot go with --kubernetes.",
            "Use --context and --selector.",
        )
        return verify_kubernetes(setup, target, access, progress)
    if target.hosts is None and not target.slurm:
        aws = with_variables(aws or AwsOptions())
        return _verify_ours(name, node, setup, access, aws, progress)
    require(name is None, "A cluster's name cannot go with --hosts or --slurm.", "Give only one.")
    setup.evidence.hardware = known_hardware(target.type) if target.type else None
    # No call goes to AWS, but hosts in a simulated account must not be reported as real.
    variables = ("AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL")
    setup.evidence.endpoint = stand_in(next(filter(None, map(os.environ.get, variables)), ""))
    runs.check_baseline(setup)
    with (
        closing(_backend_for(target, node, setup, access, progress)) as backend,
        runs.run_folder(setup, backend.label, progress) as reporter,
    ):
        runs.run_tests(setup.plan, backend, reporter).clear()
        return Result(runs.finish(reporter, backend), reporter.journal.folder)


def _backend_for(
    target: TargetOptions,
    node: NodeChoice | None,
    setup: runs.Setup,
    access: AccessOptions,
    progress: Progress,
) -> Backend:
    require(
        node is None or target.hosts,
        "--node picks from our cluster's nodes, or from those of --hosts.",
        "List the nodes in a file, and give it as --hosts.",
    )
    nodes = _pick(read_hosts(target.hosts), node, setup) if target.hosts else []
    if target.slurm:
        from efalaunch.backends.slurm import SlurmBackend

        return SlurmBackend(target.partition, nodes, longest_seconds(setup.plan), progress)
    return HostsBackend(nodes, access, progress)


def _verify_ours(
    name: str | None,
    node: NodeChoice | None,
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
    chosen = None if node is None else _pick(cluster.nodes, node, setup, cluster.name)
    with runs.run_folder(setup, cluster.name, progress) as reporter:
        journal = reporter.journal
        journal.billing(cluster.hourly_usd, now())
        whole = Ec2Backend(aws, cluster, access, journal, topology=setup.plan.thorough)
        backend = whole if chosen is None else Subset(whole, [each.name for each in chosen])
        if (missing := whole.shortfall()) and chosen is None:
            evidence.findings.append(missing)
        elif missing:
            evidence.advisories.append(replace(missing, severity="warning"))
        with closing(backend):
            runs.run_tests(setup.plan, backend, reporter).clear()
        record = runs.finish(reporter, backend, aws_options, launched=False)
        return Result(record, journal.folder, whole.cluster)


def _pick(
    nodes: Sequence[Node], choice: NodeChoice | None, setup: runs.Setup, cluster: str | None = None
) -> list[Node]:
    """The nodes that --node names. The reports say so if others are left out."""
    chosen = pick_nodes(nodes, choice, cluster)
    if len(chosen) < len(nodes):
        setup.evidence.advisories.append(only_some([node.name for node in chosen], len(nodes)))
    return chosen
