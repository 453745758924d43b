"""The tests of a run. The campaign, the estimate, the deadline and the verdict follow this list."""

from efalaunch.acceptance.plan import MAX_WAVES, Plan
from efalaunch.acceptance.stages.after_load import AfterLoad
from efalaunch.acceptance.stages.collectives import Alltoall, Collectives
from efalaunch.acceptance.stages.compute import Compute
from efalaunch.acceptance.stages.conda import Conda
from efalaunch.acceptance.stages.container import Container
from efalaunch.acceptance.stages.dcgm import Dcgm
from efalaunch.acceptance.stages.image import StartPull, SurveyImage
from efalaunch.acceptance.stages.one_node import OneNode
from efalaunch.acceptance.stages.own_image import OwnImage
from efalaunch.acceptance.stages.pairs import Pairs
from efalaunch.acceptance.stages.probe import Probe
from efalaunch.acceptance.stages.pytorch import Pytorch
from efalaunch.acceptance.stages.stage import Stage
from efalaunch.model.hardware import Hardware

#: Within a phase they run, and are judged, in this order.
STAGES: tuple[Stage, ...] = (
    Probe(),
    StartPull(),
    Conda(),
    OneNode(),
    Dcgm(),
    SurveyImage(),
    AfterLoad(),
    Compute(),
    Pairs(),
    Collectives(),
    Alltoall(),
    Pytorch(),
    Container(),
    OwnImage(),
)

_LONGEST_BOOT = 1800.0


def stages_of(plan: Plan) -> list[Stage]:
    """Those that apply."""
    return [s for s in STAGES if s.applies(plan) and not (s.needs_host and plan.confined)]


def modelled_seconds(plan: Plan, hardware: Hardware, nodes: int) -> float:
    """From the first SSH to the verdict on a healthy cluster."""
    stages = stages_of(plan) if hardware.gpus else [Probe()]
    return sum(stage.seconds(plan, hardware, nodes) for stage in stages)


def longest_seconds(plan: Plan) -> float:
    """From launch to the verdict if nodes boot slowly and every test runs to its deadline."""
    wave = _LONGEST_BOOT + sum(stage.longest(plan) for stage in stages_of(plan))
    return wave * (1 + min(plan.replacements, MAX_WAVES))
