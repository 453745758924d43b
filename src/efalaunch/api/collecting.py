"""`diagnose --cluster`: take what a hung job's nodes can tell, and keep it in a folder."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.commands import choose_nodes
from efalaunch.cluster.connect.hostfile import host_name
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.diagnosis import collected, survey
from efalaunch.diagnosis.survey import Survey
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome, Shell
from efalaunch.report.folder import create_run_folder, file_name, release_run_folder
from efalaunch.util.parallel import fan_out
from efalaunch.util.paths import expand_path
from efalaunch.util.secrets import redact

_TIMEOUT = 300
_MAX_OUTPUT_BYTES = 128 << 20
#: One node answers for the whole job. Others are asked only if it does not.
_MOST_NODES_ASKED = 3


def collect(
    name: str,
    save: Path | None,
    wait: float,
    access: AccessOptions | None,
    aws: AwsOptions | None,
    progress: Progress,
) -> Path:
    """Take two readings, `wait` seconds apart. Returns their folder."""
    place = save and expand_path(save)
    if place and place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise UsageError(f"{save} is not an empty folder.", "Give --save a new folder.")
    account = open_account(aws)
    cluster = find_cluster(account, name, changing=True)
    nodes = choose_nodes(cluster)
    folder = create_run_folder(save, f"{cluster.name}-hang")
    try:
        with open_cluster(
            account, cluster, with_variables(access or AccessOptions()), progress
        ) as shell:
            entries = _collect(shell, nodes, folder, wait, progress)
        _save(folder / collected.INDEX, collected.index_text(cluster.name, entries).encode())
    finally:
        release_run_folder(folder)
    return folder


def _collect(
    shell: Shell, nodes: Sequence[Node], folder: Path, wait: float, progress: Progress
) -> list[collected.CollectedNode]:
    progress.phase("Looking for the job")
    outcomes = _run(shell, {node.name: survey.survey_script() for node in nodes})
    started = time.monotonic()
    surveys = {name: survey.parse(one.stdout) for name, one in outcomes.items() if one.ok}
    if not surveys:
        raise UsageError(
            f"No node answered: {next(iter(outcomes.values())).reason}.",
            "Check the way to them with `efalaunch status` and `efalaunch ssh`.",
        )
    # What the kernel said before the job began is not about it.
    age = max((process.age for one in surveys.values() for process in one.processes), default=None)
    for name, one in surveys.items():
        lines = "".join(f"{line}\n" for line in one.kernel_lines(age))
        _save(folder / file_name(name) / "kernel.log", redact(lines).encode())
    readings: list[dict[str, Survey]] = []
    for number in (1, 2):
        if readings and age is not None:
            time.sleep(wait)
        progress.phase(f"Taking reading {number} of 2")
        if report := _ask_ras(shell, surveys):
            _save(folder / f"ras-{number}.txt", redact(report).encode())
        since = time.monotonic() - started
        taken = _run(shell, {n: survey.dumps_script(one, since) for n, one in surveys.items()})
        readings.append({name: survey.parse(one.stdout) for name, one in taken.items()})
        for name, reading in readings[-1].items():
            for rank, data in reading.dumps.items():
                if number == 1 or data != readings[0][name].dumps.get(rank):
                    _save(folder / file_name(name) / f"dump-{number}-rank_{rank}.gz", data)
    for name in (name for name, one in outcomes.items() if one.cut_off):
        progress.warn(f"{name} could not be asked: {outcomes[name].reason}.")
    return [
        _entry(node, outcomes[node.name], surveys.get(node.name), readings[-1].get(node.name))
        for node in nodes
    ]


def _run(shell: Shell, scripts: Mapping[str, str]) -> dict[str, Outcome]:
    return fan_out(
        lambda name: shell.run(name, scripts[name], timeout=_TIMEOUT, limit=_MAX_OUTPUT_BYTES),
        list(scripts),
    )


def _ask_ras(shell: Shell, surveys: Mapping[str, Survey]) -> str:
    addresses = [(name, address) for name, one in surveys.items() if (address := one.ras_address())]
    for name, address in addresses[:_MOST_NODES_ASKED]:
        outcome = _run(shell, {name: survey.ras_script(*address)})[name]
        if outcome.ok and outcome.stdout:
            return outcome.stdout
    return ""


def _entry(
    node: Node, outcome: Outcome, first: Survey | None, last: Survey | None
) -> collected.CollectedNode:
    first, later = first or Survey(), (last or Survey()).counters
    return collected.CollectedNode(
        name=file_name(node.name),
        hostname=first.hostname or host_name(node.address),
        address=node.address,
        instance_id=node.instance_id or "",
        # Where the way to it failed, or our key did, nothing is known against the node.
        error=""
        if outcome.cut_off or outcome.trouble in (None, "refused")
        else redact(outcome.reason),
        ranks={str(pid): rank for pid, rank in first.ranks().items()},
        counters={name: [n, later[name]] for name, n in first.counters.items() if name in later},
    )


def _save(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}.", "Give --save a folder with room."
        ) from None
