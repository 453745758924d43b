"""The order of a run: nodes alone, then in pairs, then all together, replacing on the way."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from efalaunch.acceptance.plan import MAX_WAVES, Plan
from efalaunch.acceptance.reports import Reporter
from efalaunch.acceptance.roster import Roster
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages import longest_seconds, stages_of
from efalaunch.acceptance.stages.stage import ClusterStage, NodeStage
from efalaunch.acceptance.verdict.judgement import Judgement
from efalaunch.backends.backend import Backend
from efalaunch.cluster.connect.hostfile import topology_order
from efalaunch.errors import EfalaunchError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list, plural


class Campaign:
    """One run's tests, on a back end's nodes."""

    def __init__(self, plan: Plan, backend: Backend, reporter: Reporter) -> None:
        self._plan, self._backend, self._reporter = plan, backend, reporter
        self._journal, self._evidence = reporter.journal, reporter.journal.evidence
        launcher = backend.launcher(plan.options.environment)
        longest = longest_seconds(replace(plan, replacements=0))
        self.session = Session(plan, launcher, self._journal, longest)
        self.roster = self.session.roster
        self._stages = stages_of(plan)
        self._replacements, self._waves = plan.replacements, 0
        self._evidence.stages = [stage.name for stage in self._stages]
        self._evidence.python = plan.options.python
        self._evidence.remedies = backend.remedies

    def run(self) -> None:
        """Test until the verdict is about one settled set of nodes. The caller then `clear`s."""
        newcomers = self.roster.update(self._backend.nodes())
        for name, reason in self._backend.unavailable().items():
            self.roster.exclude(name, reason)
        while newcomers:
            judgement = self._alone([name for name in newcomers if not self.roster[name].excluded])
            promising = True
            if self._of_phase("pairs"):
                promising = self._run_phase("pairs", self._fit(judgement))
                judgement = self._judge()
            newcomers = self._replace(judgement)
            if not newcomers:
                judgement = self._together(judgement, promising)
                put_off = self._replaceable(judgement)
                newcomers = self._replace(judgement) or self.roster.untested()
                if put_off and not newcomers:
                    # No node came in the culprits' place, so the rest are proven without them.
                    self._together(self._judge(), promising)
        self._evidence.complete = True
        if self._plan.min_good is not None:
            self._shrink(self._plan.min_good)

    def clear(self) -> None:
        """Leave the nodes as they were found, even if interrupted in doing so."""
        self._journal.phase("Cleaning up on the nodes")
        try:
            self.session.clear()
        except KeyboardInterrupt:
            self.session.clear()
            raise

    def _judge(self) -> Judgement:
        judgement = self._reporter.judge()
        self.roster.blamed = frozenset(judgement.bad)
        return judgement

    def _of_phase(self, phase: str) -> list[ClusterStage]:
        return [s for s in self._stages if isinstance(s, ClusterStage) and s.phase == phase]

    def _run_phase(self, phase: str, nodes: Sequence[str]) -> bool:
        return all(stage.run(self.session, nodes) for stage in self._of_phase(phase))

    def _fit(self, judgement: Judgement) -> list[str]:
        """The nodes worth testing further, in topology order. A job never mixes types."""
        run = judgement.run
        broken = {r.job.nodes[0] for r in run.results if r.scope == "node" and r.broke}
        unfit = judgement.bad | broken
        ready = [n for n in self.roster.present() if self.session.is_ready(n) and n not in unfit]
        types = Counter(map(run.type_of, ready))
        usual = max(types, key=lambda t: (t == run.expected_type, types[t]), default=None)
        entries = (self.roster[name] for name in ready if run.type_of(name) == usual)
        nodes = [Node(entry.name, entry.address, topology=entry.topology) for entry in entries]
        return [node.name for node in topology_order(nodes)]

    def _alone(self, names: Sequence[str]) -> Judgement:
        """Each node starts on its own tests as soon as it answers."""
        session, roster = self.session, self.roster
        stages = [stage for stage in self._stages if isinstance(stage, NodeStage)]

        def test(name: str) -> None:
            for stage in stages:
                able = roster.is_ready(name) if stage.needs_gpus else roster.takes_scripts(name)
                if able and not session.stopping:
                    stage.run(session, name)

        session.each("Checking each node as it answers", test, names)
        for alias, first in roster.drop_duplicates().items():
            self._evidence.findings.append(
                Finding(
                    id="duplicate-host",
                    severity="warning",
                    summary=f"{alias} is the same machine as {first}, and was tested once.",
                    remedy="List it once.",
                )
            )
        judgement, new = self._judge(), set(names)
        for stage in stages:
            if stage.retest(session, [name for name in self._fit(judgement) if name in new]):
                judgement = self._judge()
        return judgement

    def _together(self, judgement: Judgement, promising: bool) -> Judgement:
        """The whole-cluster tests; once more without any culprit that only they bring to light."""
        for last in (False, True):
            fit = self._fit(judgement)
            if len(fit) > 1 and promising:
                self.session.attempt += 1
                self._run_phase("together", fit)
            self._run_phase("after", self.roster.present())
            self.session.gather_all(fit)
            self.roster.update(self._backend.nodes())
            judgement = self._judge()
            left = self._fit(judgement)
            if last or len(left) < 2 or left == fit or self._replaceable(judgement):
                break
        return judgement

    def _culprits(self, judgement: Judgement) -> list[str]:
        """Bad nodes, and silent ones too unless all are silent, which is the route's fault."""
        present = self.roster.present()
        silent = judgement.run.lost if self.roster.answering() else set()
        return [name for name in present if name in judgement.bad or name in silent]

    def _replaceable(self, judgement: Judgement) -> list[str]:
        if self._waves >= MAX_WAVES or not self._plan.replacements:
            return []
        return list(filter(self._backend.may_replace, self._culprits(judgement)))

    def _replace(self, judgement: Judgement) -> list[str]:
        """Replace what may be replaced, and return the new nodes."""
        culprits = self._replaceable(judgement)
        names, spared = culprits[: self._replacements], culprits[self._replacements :]
        self._replacements -= len(names)
        self._waves = MAX_WAVES if spared else self._waves + bool(names)
        if spared:
            flag = self._backend.remedies.limit_flag
            summary = f"{flag} ran out, with {plural(len(spared), 'node')} still to replace."
            self._advise("replacements-exhausted", summary, f"Raise {flag}.")
        if not names:
            return []
        self._run_phase("after", names)
        latest = self._judge()
        try:
            successors = self._backend.replace(names, self._journal)
        except EfalaunchError as error:
            summary = f"{name_list(names)} could not be replaced. {error.message}"
            self._advise("replacement-failed", summary, error.remedy)
            successors, self._waves = {}, MAX_WAVES
        for name, successor in successors.items():
            self.roster.retire(name, successor, latest.against(name) or judgement.against(name))
        return self.roster.update(self._backend.nodes())

    def _shrink(self, least: int) -> None:
        """Remove the bad nodes, if the run passes without them."""
        judgement = self._judge()
        culprits = self._culprits(judgement)
        culprits += [n for n in self.roster.present() if self.roster[n].excluded]
        causes = {name: judgement.against(name) for name in culprits}
        if not causes:
            return
        trial = replace(self._evidence, nodes=deepcopy(self._evidence.nodes))
        without = Roster(trial.nodes)
        for name, findings in causes.items():
            without.retire(name, None, findings)
        left = len(without.present())
        if left < least:
            summary = f"Only {plural(left, 'node')} would be left, and --min-good asks for {least}."
            self._advise("too-few-good", summary, "Lower --min-good, or raise --replace.")
        elif self._reporter.record(Judgement(trial, self._journal.raw)).verdict == "pass":
            self._remove(causes)

    def _remove(self, causes: dict[str, list[Finding]]) -> None:
        try:
            self._backend.remove(list(causes), self._journal)
        except EfalaunchError as error:
            summary = f"{name_list(causes)} could not be removed. {error.message}"
            self._advise("removal-failed", summary, error.remedy)
            return
        for name, findings in causes.items():
            self.roster.retire(name, None, findings)
        self.roster.update(self._backend.nodes())
        left = plural(len(self.roster.present()), "node")
        summary = f"Removed {name_list(causes)}, which leaves {left}, as --min-good allows."
        self._advise("nodes-removed", summary, "")

    def _advise(self, id: str, summary: str, remedy: str) -> None:
        self._journal.warn(summary)
        finding = Finding(id=id, severity="warning", summary=summary, remedy=remedy)
        self._evidence.advisories.append(finding)
