"""Giving node faults to instances that exist, and curing them."""

from collections.abc import Sequence
from functools import partial

from efalaunch.sim.account.ec2.lifecycle import GONE, state_of
from efalaunch.sim.account.state import Account, now
from efalaunch.sim.faults import Fault, bad_paths, node_faults


def strike_running(account: Account, added: Sequence[Fault], *, cure: bool) -> None:
    """With `cure`, instances lose every other fault. The caller holds the lock, then flushes."""
    for instance_id, (_, instance) in account.instances.items():
        before = (instance["faults"], instance["bad_paths"])
        faults, paths = node_faults(added, instance["index"]), bad_paths(added, instance["index"])
        if not cure:
            faults, paths = faults | before[0], paths | before[1]
        if state_of(instance) in GONE or (faults, paths) == before:
            continue
        began = dict.fromkeys(faults - before[0], now().replace(microsecond=0))
        instance.update(faults=faults, bad_paths=paths)
        instance.setdefault("struck_at", {}).update(began)
        account.tell_nodes(partial(account.machines.set_faults, instance_id, faults, paths))
