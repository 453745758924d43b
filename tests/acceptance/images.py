"""The back end in memory, with a container runtime and an image on every node."""

import json
import re
from dataclasses import dataclass, field, replace

from efalaunch.jobs.job import JobOutcome
from tests.acceptance.memory import Cluster, Ended, MemoryLauncher

PLUGIN = "/opt/amazon/ofi-nccl/lib/libnccl-net.so"
ON_SOCKETS = (
    (r".*NET/OFI.*\n", ""),
    (r"Libfabric/\d/GDRDMA", "Socket/0"),
    ("Libfabric", "Socket"),
)


@dataclass
class Image:
    """By default it is sound."""

    #: Over what survey.py prints for a sound image.
    survey: dict = field(default_factory=dict)
    #: Patterns to replace in its ranks' logs.
    edits: tuple = ()
    #: Its share of the host's speed.
    speed: float = 1.0
    loaded: tuple = (PLUGIN,)
    #: What a rank raises, and how a job ends, in place of a table.
    error: str = ""
    outcome: JobOutcome | None = None
    #: Whether its ranks get so far as to leave a log.
    starts: bool = True

    def surveyed(self):
        facts = {"python": "/usr/bin/python3", "torch": "2.9.0", "cuda": "12.8"}
        facts |= {"plugins": [{"path": PLUGIN, "is_aws": True}], "wanted": "libnccl-net.so"}
        return f"efalaunch-survey {json.dumps(facts | self.survey)}\n"

    def log(self, sound):
        for pattern, new in self.edits:
            sound = re.sub(pattern, new, sound)
        result = {"torch": "2.9.0", "libraries": {"libnccl": [], "plugin": list(self.loaded)}}
        result |= {"error": self.error} if self.error else {}
        return f"{sound}efalaunch-torch {json.dumps(result)}\n"


class ImageLauncher(MemoryLauncher):
    def script(self, id, node, script, timeout):
        if id != "container-pull":
            return super().script(id, node, script, timeout)

        def pull():
            self.cluster.titles.append((node, "pull the image"))
            pulled = JobOutcome("sh", "exited", 0, "runtime docker\nimage sha256:ab\n")
            return self.cluster.machines[node].answer(id) or pulled

        return Ended(self.workspace, id, [node], pull)

    def direct(self, job, files, wrap):
        return Ended(self.workspace, job.id, job.nodes, lambda: self._inside(job, wrap))

    def _inside(self, job, wrap):
        cluster, image = self.cluster, self.cluster.image
        machines = [cluster.machines[node] for node in job.nodes]
        cluster.wrappers.append(wrap(job.nodes[0], ()))
        if "survey" in job.id:
            return machines[0].answer(job.id) or JobOutcome("", "exited", 0, image.surveyed())
        twin = replace(job, id=job.id.removeprefix("container-") + "-inside")
        usual, cluster.efficiency = cluster.efficiency, cluster.efficiency * image.speed
        outcome = self._run(twin)
        cluster.efficiency = usual
        for machine in machines:
            log = image.log(machine.logs.pop(twin.id, ""))
            machine.logs |= {job.id: log} if image.starts else {}
        return image.outcome or outcome


class ImageCluster(Cluster):
    def __init__(self, folder, size=2, **image):
        super().__init__(folder, size)
        self.image, self.wrappers = Image(**image), []

    def launcher(self, environment):
        return ImageLauncher(self, environment)

    def test(self, **options):
        return super().test(**{"container": "team/train:1", "level": "quick", **options})
