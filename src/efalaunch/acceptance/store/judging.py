"""judging.json: how `report` was last told to judge a run, so that the next call agrees with it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from efalaunch.acceptance.store.evidence import MAX_BYTES, Evidence
from efalaunch.errors import UsageError
from efalaunch.model.record import RunRecord
from efalaunch.nccl.thresholds import Thresholds
from efalaunch.report.document import from_json, to_json
from efalaunch.report.folder import load_record, replacing
from efalaunch.util.jsondata import from_data, read_json, to_bytes

FORMAT_VERSION = 1
FILE_NAME = "judging.json"
#: A copy of the report.json that the run itself was given as its baseline.
BASELINE_NAME = "baseline.json"


@dataclass(frozen=True)
class Judging:
    """What has been said on top of the run's own settings."""

    thresholds: Thresholds | None = None
    strict: bool = False
    waived: list[str] = field(default_factory=list)
    #: The baseline's whole report.json, so that the folder stands on its own.
    baseline: dict[str, Any] | None = None
    version: int = FORMAT_VERSION

    def applied_to(self, evidence: Evidence) -> Evidence:
        """The evidence, to be judged in this way."""
        return replace(
            evidence,
            thresholds=self.thresholds or evidence.thresholds,
            strict=self.strict or evidence.strict,
            waived=list(dict.fromkeys([*evidence.waived, *self.waived])),
        )

    def baseline_in(self, folder: Path) -> RunRecord | None:
        """The baseline that it names, or else the run's own."""
        if self.baseline is not None:
            return from_json(self.baseline, str(folder / FILE_NAME))
        return load_record(folder / BASELINE_NAME) if (folder / BASELINE_NAME).exists() else None


def load_judging(folder: Path) -> Judging:
    """What a run folder remembers."""
    path, remedy = folder / FILE_NAME, "`efalaunch report --reset` forgets it."
    if not path.exists():
        return Judging()
    try:
        document = read_json(path, "record of how the run is judged", MAX_BYTES)
    except UsageError as error:
        raise UsageError(error.message, remedy) from None
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} is from a newer release.", "Upgrade efalaunch.")
    return from_data(Judging, document, path, remedy)


def save_judging(judging: Judging, folder: Path) -> None:
    """Remember it. With nothing to remember there is no file."""
    if judging != Judging():
        with replacing(folder / FILE_NAME) as file:
            file.write(to_bytes(judging))
    elif (folder / FILE_NAME).exists():
        try:
            (folder / FILE_NAME).unlink()
        except OSError as error:
            message = f"Cannot remove {folder / FILE_NAME}: {error.strerror}."
            raise UsageError(message, "Check that the folder can be written to.") from None


def save_baseline(baseline: RunRecord, folder: Path) -> None:
    """Keep the baseline of a run with it."""
    with replacing(folder / BASELINE_NAME) as file:
        file.write(to_bytes(to_json(baseline)))
