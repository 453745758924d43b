"""How each runtime starts an image with the GPUs and EFA, and how its containers are ended."""

import shlex
from collections.abc import Mapping, Sequence

from efalaunch.containers.pull import Pulled
from efalaunch.containers.reference import Reference
from efalaunch.jobs.direct import Wrapper

#: All that EFA needs. AWS's own scripts add --privileged, which it does not.
_DOCKER_FLAGS = (
    *("--gpus", "all", "--network", "host", "--ipc", "host", "--device", "/dev/infiniband"),
    *("--ulimit", "memlock=-1", "--ulimit", "stack=67108864"),
)
_APPTAINER_FLAGS = ("--nv", "--cleanenv", "--no-home")

# A container belongs to the daemon, and outlives a client that is killed.
_REMOVE = """\
n=0
while left=$({docker} ps --all --quiet --filter {label}) || exit 1; [ -n "$left" ]; do
  [ $n -lt 40 ] || {{ echo "containers are still there:" $left >&2; exit 1; }}
  {docker} rm --force --volumes $left > /dev/null 2>&1 || sleep 1
  n=$((n+1))
done
"""


def _docker_flags(pulled: Pulled) -> tuple[str, ...]:
    return (*_DOCKER_FLAGS, *(("--device", "/dev/gdrdrv") if pulled.has_gdrdrv else ()))


def wrapper(
    reference: Reference,
    pulled: Pulled,
    python: str,
    *,
    workdir: str,
    folders: Sequence[str],
    marker: str,
) -> Wrapper:
    """Starts `python` in the image, with these folders in it. The entrypoint is not run."""
    runtime = pulled.runtime.split()
    if runtime[-1] == "docker":
        label = f"efalaunch.job={marker}"
        # Unlike --volume, this does not make a folder of root's once ours has gone.
        mounts = [f"--mount=type=bind,source={folder},target={folder}" for folder in folders]
        ours = ("--rm", f"--label={label}", "--no-healthcheck", *mounts, f"--entrypoint={python}")
        return Wrapper(
            (*runtime, "run", *_docker_flags(pulled), *ours, str(reference)),
            undo=_REMOVE.format(docker=pulled.runtime, label=shlex.quote(f"label={label}")),
        )
    suffix = "sqsh" if pulled.runtime == "pyxis" else "sif"
    image = reference.name if reference.is_file else f"{workdir}/image/image.{suffix}"
    if pulled.runtime == "pyxis":
        flags = (
            f"--container-image={image}",
            f"--container-mounts={','.join(f'{folder}:{folder}' for folder in folders)}",
            *("--no-container-mount-home", "--no-container-entrypoint"),
        )
        return Wrapper((python,), step_flags=flags)
    # Where it cannot mount an image it unpacks it, and that copy has to go with our folder.
    scratch = f"{pulled.runtime.upper()}_TMPDIR={workdir}/image"
    ours = (f"--env=EFALAUNCH_JOB={marker}", *(f"--bind={folder}" for folder in folders))
    return Wrapper(("env", scratch, *runtime, "exec", *_APPTAINER_FLAGS, *ours, image, python))


def command_for(reference: Reference, pulled: Pulled, environment: Mapping[str, str]) -> str:
    """How to start the image as it was tested, with the variables of --env."""
    runtime, settings = pulled.runtime.split(), [f"{k}={v}" for k, v in environment.items()]
    flags = [word for setting in settings for word in ("--env", setting)]
    if runtime[-1] == "docker":
        return shlex.join((*runtime, "run", *_docker_flags(pulled), *flags, str(reference)))
    if pulled.runtime == "pyxis":
        image = f"--container-image={reference.for_enroot}"
        return shlex.join(
            ("srun", image, "--no-container-mount-home", *(["env", *settings] if settings else ()))
        )
    image = reference.name if reference.is_file else f"docker://{reference}"
    return shlex.join((*runtime, "exec", *_APPTAINER_FLAGS, *flags, image))
