"""`verify --kubernetes`."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

from efalaunch.acceptance.stages import longest_seconds
from efalaunch.api import runs
from efalaunch.api.results import Result
from efalaunch.containers.reference import parse_reference
from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions, TargetOptions, require
from efalaunch.model.progress import Progress


def verify_kubernetes(
    setup: runs.Setup, target: TargetOptions, access: AccessOptions, progress: Progress
) -> Result:
    """Test the nodes in pods of the user's image, and delete those however the run ends."""
    options = setup.plan.options
    if not options.container:
        raise UsageError(
            "--kubernetes needs the image to test in.",
            "Give --container your training image, with PyTorch and AWS's EFA libraries.",
        )
    reference = parse_reference(options.container)
    require(
        not reference.is_file, "Kubernetes cannot run an image file.", "Give REGISTRY/NAME:TAG."
    )
    require(
        find_spec("kubernetes"),
        "--kubernetes needs Kubernetes's Python client.",
        "Install efalaunch with its extra: efalaunch[kubernetes].",
    )
    from efalaunch.backends.kubernetes import KubernetesBackend

    with closing(KubernetesBackend(target, str(reference), progress)) as backend:
        setup.evidence.hardware = backend.hardware
        runs.check_baseline(setup)
        with runs.run_folder(setup, backend.label, progress) as reporter:
            lifetime = longest_seconds(replace(setup.plan, confined=backend.confined))
            backend.start(options.container_python, lifetime, access.connect_timeout)
            runs.run_tests(setup.plan, backend, reporter).clear()
            return Result(runs.finish(reporter, backend), reporter.journal.folder)
