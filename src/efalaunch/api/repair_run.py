"""One repair under its lock: a last look at the old nodes, the change, and tests of the new."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from efalaunch.acceptance import departures, newcomers
from efalaunch.acceptance.disproof import would_have_found
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.reports import Reporter
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.store.evidence import now
from efalaunch.acceptance.verdict.record import record_of
from efalaunch.api import runs
from efalaunch.aws.access import console_output
from efalaunch.aws.launched import read_launch, report_impaired
from efalaunch.aws.session import Aws
from efalaunch.backends.ec2 import Ec2Backend
from efalaunch.backends.subset import PeerTakenError, Trial, only_some
from efalaunch.cluster.connect.access import BOOT_TIME
from efalaunch.cluster.connect.address import ensure_address
from efalaunch.cluster.connect.admitted import admitted_keys, node_key
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.cluster.lifecycle.census import Census
from efalaunch.cluster.lifecycle.changes import Change, Seat, seat_of
from efalaunch.cluster.lifecycle.deadline import confirm_deadline, set_deadline
from efalaunch.cluster.lifecycle.inventory import refresh
from efalaunch.cluster.lifecycle.lock import RepairLock
from efalaunch.cluster.lifecycle.relaunch import Pattern
from efalaunch.cluster.lifecycle.repair import Repairer, check_launch
from efalaunch.cluster.lifecycle.restart import reboot_nodes
from efalaunch.cluster.lifecycle.retired_hosts import Host, add_retired, remembered_gpus
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import MAX_NODES, AccessOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.record import RunRecord
from efalaunch.report.folder import release_run_folder
from efalaunch.util.durations import format_duration
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

#: How many times each new node may be replaced in turn, unless `retries` says otherwise.
RETRIES_EACH = 2
_MOST_GREETED = 6


@dataclass(frozen=True)
class Limits:
    """How far a repair may go."""

    #: End or reboot nodes even if their GPUs are in use.
    force: bool = False
    #: Seconds to wait for capacity.
    wait: float | None = None
    #: How many new nodes that turn out bad may be replaced in turn.
    retries: int | None = None

    def __post_init__(self) -> None:
        require(
            0 <= (self.retries or 0) <= MAX_NODES,
            f"--retries {self.retries} is out of range.",
            f"Give 0 to {MAX_NODES}.",
        )


class RepairRun:
    """Call `prepare`, which changes nothing, and then `carry_out`."""

    def __init__(
        self,
        aws: Aws,
        census: Census,
        lock: RepairLock,
        backend: Ec2Backend,
        access: AccessOptions,
        plan: Plan,
        reporter: Reporter,
        limits: Limits,
    ) -> None:
        self._aws, self._lock, self._backend, self._access = aws, lock, backend, access
        self._plan, self._reporter, self._limits = plan, reporter, limits
        self._journal, self.evidence = reporter.journal, reporter.journal.evidence
        self._shell, self._retired = backend.shell, census.retired
        self.repairer = Repairer(aws, census, lock, self._journal, self._before_ending)
        self._trial = Trial(backend, plan.options.environment, self._replace_again)
        self._session = Session(plan, self._trial.launcher({}), self._journal, 0)
        self._pattern: Pattern | None = None
        self._looks: dict[str, departures.LastLook] = {}
        self._causes: dict[str, list[Finding]] = {}
        self._retries, self._began = 0, now()
        #: Whether the run folder holds anything of the nodes as they were.
        self.kept_evidence = False

    def prepare(self, change: Change) -> None:
        """Refuse what cannot or must not be done, and read what the old nodes have to tell."""
        census, leaving = self.repairer.census, (*change.ending, *change.rebooting)
        new = len(change.seats) + len(change.untested)
        given = self._limits.retries
        self._retries = RETRIES_EACH * new if given is None else given
        if change.seats or (change.untested and self._retries):
            self._journal.phase("Reading the launch")
            self._pattern = self._read_pattern(change)
        if change.seats and self._pattern:
            deadline = census.deadline([node.name for node in leaving])
            check_launch(self._aws, self._pattern, deadline)
        if leaving:
            self._journal.phase(f"Looking at {name_list(node.name for node in leaving)}")
            self._require_idle(leaving, "rebooted" if change.rebooting else "ended")
            self._looks = departures.look_at(self._shell, [node.name for node in leaving])
            known = {name: verdict.causes for name, verdict in census.verdicts.items()}
            self._causes = departures.causes_of(self._looks, self.evidence.hardware, known)

    def carry_out(self, change: Change) -> RunRecord | None:
        """Make the change, and test the nodes that it brings. None if it brings none."""
        repairer, self._began = self.repairer, now()
        self._journal.billing(change.cluster.hourly_usd, self._began)
        if change.ending:
            names = name_list(node.name for node in change.ending)
            self._journal.warn(f"All that is on the local disks of {names} will be lost.")
        self._keep_evidence(change)
        if change.rebooting:
            self._reboot(change.rebooting)
        elif self._pattern and change.seats:
            self._swap(change.seats, change.ending)
            if change.count != change.cluster.count:
                repairer.set_count(change.count)
        else:
            # The count goes first, so that the cluster never looks as if it had lost nodes.
            if change.count != change.cluster.count:
                repairer.set_count(change.count)
            repairer.end(change.ending)
            self._follow()
        subjects = [*change.untested, *repairer.added, *(n.name for n in change.rebooting)]
        if not subjects:
            self._journal.end_phase()
            release_run_folder(self._journal.folder)
            return None
        self._enter_replaced(change)
        return self._test(subjects, new=not change.rebooting)

    def _others(self, nodes: Sequence[str]) -> list[str]:
        """The running nodes but these, the likeliest to be sound first."""
        census, rank = self.repairer.census, ("good", "unknown", "bad")
        names = [n.name for n in census.cluster.nodes if n.state == "running"]
        return sorted(
            (name for name in names if name not in nodes),
            key=lambda name: (rank.index(census.verdicts[name].health), name in census.untested),
        )

    def _read_pattern(self, change: Change) -> Pattern:
        census, cluster = self.repairer.census, change.cluster
        leaving = [node.name for node in change.ending]
        names = [*self._others(leaving), *leaving]
        ids = {node.name: node.instance_id or "" for node in cluster.nodes}
        launched = read_launch(self._aws, ids[names[0] if names else cluster.nodes[0].name])
        keys = None
        if self._access.ssh_user in (None, cluster.login_user):
            keys = admitted_keys(self._shell, self._others(leaving) or leaving)
        if keys is None:
            if not self._limits.force:
                self._require_way_in([*self._others(leaving), *leaving])
            self._journal.warn(
                f"The keys that {cluster.login_user} admits now could not be read from the nodes, "
                "so new nodes get those of the launch."
            )
        return Pattern(cluster, launched, census.tags, change.count, keys)

    def _require_way_in(self, names: Sequence[str]) -> None:
        """Without one, new nodes would bill and could not be tested."""
        running = {n.name for n in self.repairer.census.cluster.nodes if n.state == "running"}
        asked = [name for name in names if name in running][:_MOST_GREETED]
        hellos = fan_out(lambda name: self._shell.run(name, "# say hello", timeout=30), asked)
        if asked and not any(outcome.ok for outcome in hellos.values()):
            raise UsageError(
                f"No node of {self._backend.cluster.name} could be reached, so a new one could "
                f"not be tested, and nothing was changed: {hellos[asked[0]].reason.rstrip('.')}.",
                "Mend the way in first. If every node is dead, pass --force.",
            )

    def _require_idle(self, nodes: Sequence[Node], verb: str) -> None:
        names = [node.name for node in nodes if node.state == "running"]
        hardware = self.evidence.hardware
        if names and hardware and hardware.gpus and not self._limits.force:
            departures.require_idle(self._shell, names, self._others(names), verb)

    def _keep_evidence(self, change: Change) -> None:
        """A reboot clears the kernel's log, so what came before it is kept under other names."""
        suffix = "-before-reboot" if change.rebooting else ""
        for node in (*change.ending, *change.rebooting):
            look = self._looks[node.name]
            texts = {"probe": look.probe.stdout, "dmesg": look.kernel_log}
            texts["console"] = self._console(node)
            files = {f"{kind}{suffix}": text for kind, text in texts.items()}
            departures.keep_files(self._session, node.name, files)
            self.kept_evidence |= any(texts.values())

    def _console(self, node: Node) -> str:
        with suppress(EfalaunchError):
            return console_output(self._aws, node.instance_id or "", latest=True)
        return ""

    def _swap(self, seats: Sequence[Seat], ending: Sequence[Node]) -> None:
        assert self._pattern
        wait, retries = self._limits.wait or 0, self._retries
        lost = [seat[-1] for seat in seats if seat and seat[-1] not in ending]
        if lost:
            self._record_hosts(lost)
        self.repairer.swap(self._pattern, seats, ending, wait=wait, retries=retries)
        self._follow()

    def _follow(self) -> None:
        cluster = self.repairer.look_again().cluster
        self._journal.billing(cluster.hourly_usd, self._began)
        # The node that held the public address may have been lost before this command began.
        self._backend.follow(ensure_address(self._aws, cluster))

    def _before_ending(self, nodes: Sequence[Node]) -> None:
        """A launch can take long, so look once more. Then put the hosts on record, and tell EC2."""
        if old := [node for node in nodes if node.name not in self._trial.names]:
            if self.repairer.removed:
                self._shell.reopen(refresh(self._aws, self._backend.cluster))
            self._require_idle(old, "ended")
        self._record_hosts(nodes)
        faulty = [n for n in nodes if n.state == "running" and self._causes.get(n.name)]
        for answering in (True, False):
            ids = [
                node.instance_id or ""
                for node in faulty
                if bool(self._looks[node.name].probe.stdout) == answering
            ]
            # It is only feedback, and an older stack does not allow it.
            with suppress(EfalaunchError):
                report_impaired(self._aws, ids, answering=answering)

    def _record_hosts(self, nodes: Sequence[Node]) -> None:
        seen, hosts = remembered_gpus(self._backend.cluster.id), []
        for node in nodes:
            look, causes = self._looks.get(node.name), self._causes.get(node.name)
            uuids = (look.uuids if look else []) or seen.get(node.instance_id, [])
            # A sound node that `resize` lets go is welcome back.
            if causes or self._pattern:
                hosts.append(Host.of(node.name, uuids, causes[0].id if causes else ""))
        known = {host.node for host in self._retired.hosts}
        self._lock.check()
        self._retired = add_retired(
            self._aws,
            self._retired,
            [host for host in hosts if host.node not in known],
            self.repairer.next_number,
        )

    def _enter_replaced(self, change: Change) -> None:
        seats = [seat[-1] for seat in change.seats if seat]
        for node in dict.fromkeys([*change.ending, *seats]):
            if successor := self.repairer.census.successor_of(node.name):
                look, causes = self._looks.get(node.name), self._causes.get(node.name, [])
                departures.enter_as_retired(self._session, node, look, successor, causes)

    def _replace_again(self, names: Sequence[str], _: Progress) -> Mapping[str, str]:
        """For the campaign: swap new nodes that failed their tests."""
        census, judgement = self.repairer.census, self._reporter.judge()
        nodes = {node.name: node for node in census.cluster.nodes if node.name in names}
        for name, node in nodes.items():
            entry = self.evidence.nodes[name]
            in_use = entry.excluded and entry.excluded.id == "gpus-busy" and entry.excluded.evidence
            if in_use and not self._limits.force:
                raise UsageError(f"The GPUs of {name} are in use.", "Stop that work first.")
            self._looks |= departures.look_at(self._shell, [name])
            self._causes[name] = judgement.against(name)
            texts = {"dmesg": self._looks[name].kernel_log, "console": self._console(node)}
            departures.keep_files(self._session, name, texts)
        try:
            self._swap([seat_of(census, node) for node in nodes.values()], list(nodes.values()))
        except EfalaunchError:
            with suppress(EfalaunchError):
                self._follow()
            raise
        return {name: new for name in nodes if (new := self.repairer.census.successor_of(name))}

    def _reboot(self, nodes: Sequence[Node]) -> None:
        aws, backend, names = self._aws, self._backend, [node.name for node in nodes]
        self._journal.phase(f"Rebooting {name_list(names)}")
        self._require_idle(nodes, "rebooted")
        self._lock.check()
        patience = self._access.connect_timeout or BOOT_TIME.total_seconds()
        absent = reboot_nodes(
            aws,
            self._shell,
            nodes,
            self._journal,
            reconnect=lambda: self._shell.reopen(refresh(aws, backend.cluster)),
            patience=patience,
        )
        self._follow()
        if absent:
            self.evidence.findings.append(
                Finding(
                    id="not-rebooted",
                    severity="warning",
                    summary=f"The node was not seen to come back in {format_duration(patience)}.",
                    remedy=f"Read its console output. {backend.remedies.replace}",
                    nodes=tuple(absent),
                    action="replace",
                    unproven=True,
                )
            )

    def _test(self, subjects: Sequence[str], *, new: bool) -> RunRecord:
        aws, evidence, trial, shell = self._aws, self.evidence, self._trial, self._shell
        verify = aws.options.command("verify", self._backend.cluster.name)
        # Peers are chosen only now, since a node that was idle before a long boot may not be.
        self._journal.phase("Waiting for the nodes to answer")
        fan_out(lambda name: shell.run(name, "# say hello", timeout=60), subjects)
        self._journal.phase("Looking for idle nodes to test against")
        others, census = self._others(subjects), self.repairer.census
        sound = [name for name in others if name not in census.bad | census.untested]
        peers = newcomers.choose_peers(shell, sound, evidence.hardware)
        trial.include(subjects, peers)
        plan = replace(self._plan, replacements=self._retries if self._pattern else 0)
        try:
            runs.run_tests(plan, trial, self._reporter).clear()
        except PeerTakenError as error:
            evidence.findings.append(newcomers.peer_taken(error, verify))
        tested, total = [node.name for node in trial.nodes()], len(self._backend.cluster.nodes)
        # The peers must not pass in the place of a node that ended before the tests began.
        vanished = any(name not in evidence.nodes for name in subjects)
        subjects = [name for name in tested if name not in peers]
        if len(tested) < total:
            evidence.advisories.append(only_some(tested, total))
            evidence.findings += [] if peers else [newcomers.no_peers(subjects, verify)]
        if (missing := self._backend.shortfall()) and vanished:
            evidence.findings.append(missing)
        elif missing:
            evidence.advisories.append(replace(missing, severity="warning"))
        if new:
            evidence.findings += self._returned_hosts(subjects)
        self._hand_over(subjects, new=new)
        record = runs.finish(self._reporter, trial, aws.options, launched=False)
        # Only now that their verdicts are kept, or a bad one could pass for finished work.
        self.repairer.mark_tested(subjects)
        return record

    def _returned_hosts(self, names: Sequence[str]) -> list[Finding]:
        judgement = self._reporter.judge()
        nodes = {node.name: node for node in record_of(judgement).nodes}

        def looked_for(name: str, cause: str) -> bool:
            return would_have_found(self.evidence, nodes[name], cause)

        return list(newcomers.returned_hosts(judgement.run, names, self._retired.hosts, looked_for))

    def _hand_over(self, names: Sequence[str], *, new: bool) -> None:
        """Let these nodes and the others log in to each other, and see to their deadline.

        A rebooted node may have been down while others joined, or while `ttl` ran.
        """
        aws, shell, evidence = self._aws, self._shell, self.evidence
        self._journal.phase(f"Introducing {name_list(names)} to the other nodes")
        census = self.repairer.look_again()
        cluster, others = census.cluster, self._others(names)
        answering = [n for n in names if n in evidence.nodes and evidence.nodes[n].answers]
        key = node_key(shell, [*others, *answering])
        evidence.advisories += share_node_key(shell, cluster, [*others, *answering], key)
        deadline = census.deadline(names)
        behind = [name for name in names if census.deadlines.get(name, deadline) != deadline]
        if behind and not new:
            # Which side missed a `ttl` is not known, and a wrong guess would end a node early.
            ttl = aws.options.command("ttl", cluster.name, "DURATION")
            self._journal.warn(
                f"The deadline of {name_list(behind)} differs from the others'. "
                f"`{ttl}`, or `off`, sets one for all."
            )
            return
        for node in cluster.nodes:
            # `ttl` ran between our reading of the deadline and EC2's listing of this node.
            if node.name in answering and node.name in behind:
                own = census.deadlines[node.name]
                try:
                    set_deadline(
                        aws, shell, replace(cluster, nodes=(node,), deadline=own), deadline
                    )
                except EfalaunchError as error:
                    self._journal.warn(str(error))
                    evidence.advisories += [replace(f, severity="warning") for f in error.findings]
        tested = tuple(node for node in cluster.nodes if node.name in names)
        part = replace(cluster, nodes=tested, deadline=deadline)
        evidence.advisories += confirm_deadline(aws, shell, part, answering)
