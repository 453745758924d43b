"""--container: what an image can and cannot do to a run."""

import json

import pytest

from efalaunch.api.report import rejudge
from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobOutcome
from tests.acceptance.images import ON_SOCKETS, PLUGIN, ImageCluster

HPCX = "/opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so"
NOT_FOUND = "cannot open shared object file: No such file or directory"
AWS, OFI = {"path": PLUGIN, "is_aws": True}, PLUGIN.replace("net.", "net-ofi.")
MISMATCH = "container-cuda-mismatch"
NO_NAME = {"wanted_error": f"libnccl-net.so: {NOT_FOUND}"}


def ended(code, output="", errors=""):
    return JobOutcome("sh", "exited", code, output, errors=errors)


def raising(words):
    return {"outcome": ended(1), "edits": [(".*\n", "")], "error": f"RuntimeError: {words}"}


def statuses(run):
    return {t.name: t.status for t in run.record.tests if t.name.startswith("container")}


def spares_the_nodes(run, size=2):
    """The host's proof stands, and no finding of the image's names a node."""
    own = [f for f in run.record.findings if f.id.startswith("container-")]
    proofs = [node.proof for node in run.record.nodes]
    return run.nodes("good") == [*range(size)] and all(proofs) and not any(f.nodes for f in own)


def test_a_sound_image_passes_with_its_libraries_its_figures_and_its_flags(tmp_path):
    cluster = ImageCluster(tmp_path, speed=0.95)
    run = cluster.test(env=("NCCL_NET_PLUGIN=ofi", "HF_TOKEN=hunter2hunter2"), level="standard")
    assert (run.verdict, statuses(run)) == (
        "pass",
        {"container_split": "ok", "container_all_reduce": "ok"},
    )
    stack = run.finding("container-stack").evidence
    assert f"plugin: the image loads 1.16.2 ({PLUGIN}); the host loads 1.16.2" in stack
    assert "all_reduce_split: 40.4 GB/s, 95% of the host's 42.5" in stack
    assert run.record.next_steps == (
        "docker run --gpus all --network host --ipc host --device /dev/infiniband --ulimit "
        "memlock=-1 --ulimit stack=67108864 --env NCCL_NET_PLUGIN=ofi --env HF_TOKEN=[redacted] "
        "team/train:1",
    )
    titles = [title for node, title in cluster.titles if node == "node-0"]
    assert titles.index("pull the image") < titles.index("start the GPU sampler")
    assert rejudge(cluster.folder).record.findings == run.record.findings


@pytest.mark.parametrize(
    ("id", "survey", "loaded", "mend"),
    [
        ("container-no-plugin", {"plugins": [], **NO_NAME}, (), "efa_installer.sh"),
        ("container-no-plugin", {"plugins": [{"path": HPCX}]}, (HPCX,), "efa_installer.sh"),
        ("container-plugin-off-path", NO_NAME, (), "LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:"),
        (
            "container-plugin-off-path",
            {"plugins": [{"path": OFI, "is_aws": True}], **NO_NAME},
            (),
            "NCCL_NET_PLUGIN=ofi",
        ),
        (
            "container-plugin-shadowed",
            {"plugins": [AWS, {"path": HPCX}]},
            (HPCX,),
            "LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:",
        ),
        (
            "container-cuda-mismatch",
            {"plugins": [{**AWS, "cuda": 13, "error": f"libcudart.so.13: {NOT_FOUND}"}]},
            (),
            "against CUDA 12",
        ),
        (
            "container-plugin-broken",
            {"plugins": [{**AWS, "error": f"libhwloc.so.15: {NOT_FOUND}"}]},
            (),
            "what it needs",
        ),
        ("container-not-efa", {"settings": {"NCCL_NET": "Socket"}}, (), "Remove that setting"),
        ("container-not-efa", {"settings": {"FI_PROVIDER": "^efa"}}, (), "Remove that setting"),
        ("container-plugin-off-path", {"settings": {"FI_PROVIDER": "^tcp"}, **NO_NAME}, (), "ENV"),
    ],
)
def test_an_image_on_sockets_fails_with_its_cause(tmp_path, id, survey, loaded, mend):
    cluster = ImageCluster(tmp_path, survey=survey, loaded=loaded, edits=ON_SOCKETS, speed=0.02)
    run = cluster.test(replacements=2, min_good=1)
    assert (run.verdict, run.ids(), run.ids("warning")) == ("fail", [id], [])
    assert mend in run.finding(id).remedy
    assert spares_the_nodes(run)
    assert (statuses(run), run.record.next_steps) == ({"container_split": "failed"}, ())


@pytest.mark.parametrize(
    ("warning", "id", "mend"),
    [
        ("Failed to find CUDA Runtime library: libcudart.so", "container-cuda-mismatch", "a link"),
        ("No eligible providers were found", "container-not-efa", "rdma-core"),
    ],
)
def test_a_plugin_that_gives_up_is_quoted(tmp_path, warning, id, mend):
    gives_up = (r"NCCL INFO NET/OFI Selected.*", f"init:152 NCCL WARN NET/OFI {warning}")
    run = ImageCluster(tmp_path, edits=(gives_up, *ON_SOCKETS[1:])).test()
    assert (run.ids(), run.finding(id).evidence[0]) == ([id], f"NET/OFI {warning}")
    assert mend in run.finding(id).remedy


def test_the_printed_command_replaces_the_image_s_interface_as_the_tests_did(tmp_path):
    run = ImageCluster(tmp_path, survey={"settings": {"NCCL_SOCKET_IFNAME": "eth0"}}).test()
    assert run.record.next_steps[0].endswith("--env NCCL_SOCKET_IFNAME==enp71s0 team/train:1")


def test_ranks_that_are_slow_to_start_prove_nothing_against_the_image(tmp_path):
    run = ImageCluster(tmp_path, outcome=JobOutcome("", "deadline", 124, ""), starts=False).test()
    assert (run.verdict, run.ids("warning")) == ("inconclusive", ["container-not-started"])
    assert "--test-timeout" in run.finding("container-not-started").remedy


def test_one_node_s_container_on_sockets_does_not_blame_that_node(tmp_path):
    edits = [(r"(?m)^(ip-10-1-0-2:.*Using network) Libfabric", r"\1 Socket")]
    run = ImageCluster(tmp_path, 3, edits=edits).test(replacements=3)
    assert run.ids() == ["container-not-efa"]
    assert run.finding("container-not-efa").evidence[-1] == "Seen on node-1."
    assert spares_the_nodes(run, 3)


@pytest.mark.parametrize(
    ("image", "verdict", "id", "words"),
    [
        ({"outcome": ended(1), "error": "too old a driver"}, "fail", "container-failed", "too old"),
        (raising("The NVIDIA driver on your system is too old"), "fail", MISMATCH, "newer AMI"),
        (raising("Found no NVIDIA driver on your system"), "fail", "container-failed", "Pyxis"),
        ({"outcome": JobOutcome("", "deadline", 124, "")}, "fail", "container-failed", "hung"),
        ({"edits": [("/GDRDMA", "")]}, "fail", "container-degraded", "GPUDirect"),
        ({"edits": [("found 32", "found 4")]}, "fail", "container-degraded", "4 of 32"),
        ({"speed": 0.65}, "fail", "container-slow", "65% of the host's"),
        ({"speed": 0.88}, "pass", "container-marginal", "88% of the host's"),
        (
            {"edits": [(r".*\[7\] NCCL.*\n", "")]},
            "inconclusive",
            "container-unproven",
            "7 of its 8",
        ),
        # As over gloo: a whole table, and nothing from NCCL.
        ({"edits": [(".*\n", "")]}, "inconclusive", "container-unproven", "0 of its 8"),
        ({"outcome": ended(0)}, "inconclusive", "container-unproven", "table is missing"),
    ],
)
def test_whatever_else_an_image_does_spares_the_nodes(tmp_path, image, verdict, id, words):
    run = ImageCluster(tmp_path, **image).test(replacements=2)
    assert (run.verdict, {*run.ids(), *run.ids("warning")}) == (verdict, {id})
    assert words in str(run.finding(id))
    assert spares_the_nodes(run)


@pytest.mark.parametrize(
    ("job", "answer", "id", "words"),
    [
        ("pull", ended(90, "wanted docker\n"), "container-runtime-missing", "docker is missing"),
        ("pull", ended(1, errors="dial tcp: i/o timeout"), "container-pull-failed", "NAT"),
        ("pull", JobOutcome("", "deadline", 124, ""), "container-pull-failed", "pulled in 30m"),
        (
            "survey",
            ended(125, "could not select device driver"),
            "container-not-started",
            "Toolkit",
        ),
        (
            "survey",
            ended(125, "requirement error: unsatisfied condition: cuda>=13.0"),
            "container-not-started",
            "too new for the nodes' driver",
        ),
        ("survey", ended(127, "executable file not found"), "container-no-pytorch", "no Python"),
    ],
)
def test_an_image_that_one_node_cannot_start_is_inconclusive(tmp_path, job, answer, id, words):
    cluster = ImageCluster(tmp_path)
    cluster[1].answers[f"container-{job}"] = answer
    run = cluster.test(replacements=2)
    assert (run.verdict, run.ids("warning"), statuses(run)) == ("inconclusive", [id], {})
    assert words in str(run.finding(id))
    assert spares_the_nodes(run)


def test_python_is_tried_where_python3_has_no_pytorch(tmp_path):
    cluster = ImageCluster(tmp_path)
    for machine in cluster:
        said = 'efalaunch-survey {"python": "/usr/bin/python3", "error": "ModuleNotFoundError"}'
        machine.answers["container-survey-1"] = ended(0, said)
    assert cluster.test().verdict == "pass"
    assert "--entrypoint=python" in cluster.wrappers[-1].argv


def test_the_image_is_not_judged_where_the_host_is_on_sockets(tmp_path):
    cluster = ImageCluster(tmp_path)
    for machine in cluster:
        machine.edits["log"] = list(ON_SOCKETS)
    run = cluster.test()
    assert (run.ids(), statuses(run)) == (["socket-fallback"], {})


def test_a_replacement_gets_the_image_and_is_proven_in_it(tmp_path):
    cluster = ImageCluster(tmp_path, 3)
    cluster[1].nvlink_speed = 0.2
    run = cluster.test(replacements=1, level="standard")
    assert (run.verdict, run.nodes("replaced")) == ("pass", [1])
    assert run.record.tests[-1].nodes == ("node-0", "node-2", "node-3")


def test_nodes_with_different_images_under_one_name_are_told_apart(tmp_path):
    cluster = ImageCluster(tmp_path)
    cluster[1].answers["container-pull"] = ended(0, "runtime docker\nimage sha256:cd\n")
    evidence = cluster.test().finding("container-images-differ").evidence
    assert evidence == ("node-0: sha256:ab", "node-1: sha256:cd")


def test_slowness_can_be_waived_and_proof_cannot(tmp_path):
    assert ImageCluster(tmp_path, speed=0.5).test(waive=("container-slow",)).verdict == "pass"
    with pytest.raises(UsageError, match="cannot be waived"):
        ImageCluster(tmp_path / "b").test(waive=("container-no-plugin",))


def test_a_run_folder_without_the_image_s_jobs_is_no_pass(tmp_path):
    cluster = ImageCluster(tmp_path)
    cluster.test()
    saved = json.loads((cluster.folder / "run.json").read_text())
    saved["container"]["jobs"].pop()
    (cluster.folder / "run.json").write_text(json.dumps(saved))
    assert rejudge(cluster.folder).verdict == "inconclusive"
