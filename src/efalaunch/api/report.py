"""`report`: judge a saved run again, with no cluster."""

from pathlib import Path

from efalaunch.acceptance.reports import with_own_baseline, write_folder
from efalaunch.acceptance.store.evidence import load_evidence
from efalaunch.acceptance.store.judging import Judging, load_judging, save_judging
from efalaunch.acceptance.store.raw import RawFiles
from efalaunch.acceptance.verdict.judgement import Judgement
from efalaunch.acceptance.verdict.record import against_baseline, record_of
from efalaunch.acceptance.verdict.waivers import parse_waivers
from efalaunch.api.results import Result
from efalaunch.model.options import JudgeOptions
from efalaunch.nccl.thresholds import read_thresholds
from efalaunch.report.document import to_json
from efalaunch.report.folder import load_record
from efalaunch.report.support import write_support_bundle
from efalaunch.util.paths import expand_path


def rejudge(
    run_dir: Path | str,
    judging: JudgeOptions | None = None,
    *,
    baseline: Path | str | None = None,
    support_bundle: bool = False,
    reset: bool = False,
) -> Result:
    """Rewrite a run folder's reports from its raw output, which never changes.

    The folder remembers the baseline, thresholds, waivers and strictness that it is given. A new
    baseline or thresholds file takes the place of the last, waivers add up, and `reset` goes back
    to the run's own settings.
    """
    given, judging = expand_path(Path(run_dir)), judging or JudgeOptions()
    folder = given.parent if given.name in ("report.json", "report.html", "run.json") else given
    evidence = load_evidence(folder)
    before = Judging() if reset else load_judging(folder)
    thresholds = read_thresholds(judging.thresholds) if judging.thresholds else before.thresholds
    now = Judging(
        thresholds=thresholds,
        strict=judging.strict or before.strict,
        waived=list(dict.fromkeys([*before.waived, *parse_waivers(judging.waive)])),
        baseline=before.baseline if baseline is None else to_json(load_record(Path(baseline))),
    )
    evidence = now.applied_to(evidence)
    record, earlier = record_of(Judgement(evidence, RawFiles(folder))), now.baseline_in(folder)
    if earlier and now.baseline:
        record = against_baseline(record, earlier, evidence.waived)
    else:
        record = with_own_baseline(record, earlier, evidence.waived)
    save_judging(now, folder)
    write_folder(record, folder)
    bundle = write_support_bundle(record, folder) if support_bundle else None
    return Result(record, folder, support_bundle=bundle)
