"""Every finding of a run can be named to --waive, is in the manual, and is raised by some test."""

import re
from pathlib import Path

from efalaunch.acceptance.verdict.waivers import NEVER_WAIVED, waivable_ids

ROOT = Path(__file__).parents[2]
MAKER = re.compile(
    r'(?:\bid ?= ?|(?:_gap|_untested|_advise|_error|_unproven|fault)\(\s*(?:\w+,\s*)?)"([a-z-]+)"'
)
#: These are about the launch or the teardown, and never count in a verdict.
ADVISORIES = {
    *("replacements-exhausted", "replacement-failed", "too-few-good", "removal-failed"),
    *("nodes-removed", "cleanup-failed", "slurm-skipped", "conda-deprecated", "waiver-unused"),
    "some-nodes-only",
    *("pod-limited", "image-differs"),
}


def text_of(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


IDS = set(
    MAKER.findall(
        text_of(*(f"src/efalaunch/{p}/**/*.py" for p in ("acceptance", "backends", "nccl")))
    )
)


def test_each_can_be_waived_or_is_known_not_to_be():
    assert len(IDS) > 50
    assert IDS - waivable_ids() - NEVER_WAIVED - ADVISORIES == set()


def test_each_is_in_the_manual():
    manual = text_of("docs/*.md")
    assert {id for id in IDS if f"`{id}`" not in manual} == set()


def test_each_is_in_some_other_test():
    others = (path for path in ROOT.glob("tests/**/*.py") if path != Path(__file__))
    tests = "".join(path.read_text() for path in others)
    assert {id for id in IDS if not re.search(rf'"{id}[":]', tests)} == set()
