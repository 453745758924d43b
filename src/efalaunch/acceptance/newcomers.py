"""Testing new or rebooted nodes in a cluster that may be at work."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.run import Run
from efalaunch.backends.subset import PeerTakenError, gpu_processes
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.probe import PROBE_TIMEOUT, parse_probe, probe_script
from efalaunch.cluster.lifecycle.retired_hosts import Host
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.health import FROM_EC2
from efalaunch.model.remote import Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

#: Blaming a node takes two good partners, and a third allows for one of them being at fault.
PEERS = 3


def choose_peers(shell: Shell, candidates: Sequence[str], hardware: Hardware | None) -> list[str]:
    """The first few that are idle and pass the node checks. It loads nothing."""
    busy = fan_out(lambda name: gpu_processes(shell, name)[1], candidates)
    idle = [name for name in candidates if busy[name] == ()][: 2 * PEERS]
    probes = fan_out(lambda name: run_repeatable(shell, name, probe_script(), PROBE_TIMEOUT), idle)
    facts = {name: parse_probe(outcome.stdout) for name, outcome in probes.items()}
    facts = {name: found for name, found in facts.items() if found.complete and found.busy == ()}
    errors = [f for f in judge_nodes(facts, hardware) if f.severity == "error" and f.blames]
    faulty = {name for finding in errors for name in finding.nodes}
    return [name for name in facts if name not in faulty][:PEERS]


def no_peers(subjects: Collection[str], verify: str) -> Finding:
    """What stays unproven when no other node could be borrowed. `verify` is the command for it."""
    return Finding(
        id="no-idle-peers",
        severity="warning",
        summary=f"No other node was both idle and sound, so EFA between {name_list(subjects)} "
        "and the rest of the cluster is unproven.",
        remedy=f"When the others are idle, run `{verify}`.",
        nodes=tuple(subjects),
        action="retest",
        unproven=True,
    )


def peer_taken(error: PeerTakenError, verify: str) -> Finding:
    """Why the tests stopped early."""
    what = "Work started on" if error.processes else "There may be work on"
    return Finding(
        id="gpus-busy",
        severity="warning",
        summary=f"{what} {error.node}, which had been idle, so the tests stopped.",
        remedy=f"When the nodes are idle, run `{verify}`.",
        nodes=(error.node,),
        evidence=error.processes,
        action="retest",
        unproven=True,
    )


def returned_hosts(
    run: Run, names: Iterable[str], hosts: Sequence[Host], looked_for: Callable[[str, str], bool]
) -> Iterator[Finding]:
    """Those of these nodes whose hosts were given back before.

    One is unproven unless the run `looked_for`, on that node, the cause for which its host went.
    """
    for name in filter(run.facts.__contains__, names):
        uuids = [gpu.uuid for gpu in run.facts[name].gpus]
        if not (host := next((host for host in reversed(hosts) if host.has(uuids)), None)):
            continue
        why = f" for {host.cause}" if host.cause else ""
        known = f"{name} has the GPUs of {host.node}, which was ended{why}"
        finding = Finding(
            id="same-host",
            severity="warning",
            summary=f"{known}: it is the same host.",
            remedy="A restart clears some faults only for a while, so watch this node.",
            nodes=(name,),
        )
        if host.cause and host.cause not in FROM_EC2 and not looked_for(name, host.cause):
            yield replace(
                finding,
                summary=f"{known}, and these tests could not have found that fault.",
                remedy="Verify the whole cluster with the level and flags that found it.",
                action="retest",
                unproven=True,
            )
        elif host.node not in run.facts:  # A run knows its own already.
            yield finding
