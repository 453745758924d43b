"""One simulated machine, with the parts that each boot makes."""

from efalaunch.sim.node.chassis import Chassis
from efalaunch.sim.node.counters import Counters
from efalaunch.sim.node.gpus import Gpus
from efalaunch.sim.node.systemd.manager import Systemd


class Node(Chassis):
    """What the stand-ins act on. Its parts know only the chassis."""

    counters: Counters
    gpus: Gpus
    systemd: Systemd
