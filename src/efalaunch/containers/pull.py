"""Finding a node's container runtime, and getting the image onto the node."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from efalaunch.containers.reference import Reference
from efalaunch.model.findings import Finding
from efalaunch.model.remote import NODE_ROOT
from efalaunch.util.durations import format_duration
from efalaunch.util.text import printable

JOB_ID = "container-pull"
TIMEOUT = 1800.0
#: A pull is given up once the disk that the tests log to has less room than this.
LEAST_FREE_GIB = 2

_NO_RUNTIME, _NO_ROOM = 90, 91

# Each runtime has a function that finds it, and one that fetches the image. The second is called
# again, with $password set, if it fails and the registry is ECR. The password goes only to the
# shell's own printf, or into one process's environment.
_RUNTIMES = {
    "docker": """\
find_docker() {
  command -v docker > /dev/null || return 1
  said=$(docker version 2>&1 > /dev/null) && runtime=docker && return
  sudo -n docker version > /dev/null 2>&1 && runtime='sudo -n docker' && return
  printf '%s\\n' "$said" >&2
  return 1
}
image_id() { $runtime image inspect --format 'image {{.Id}}' "$name"; }
fetch_docker() {
  image_id 2> /dev/null && return
  if [ -n "$password" ]; then
    login=$(printf 'AWS:%s' "$password" | base64 | tr -d '\\n')
    printf '{"auths": {"%s": {"auth": "%s"}}}' "$registry" "$login" > login/config.json
    set -- --config "$PWD/login"
  fi
  watched $runtime "$@" pull --quiet "$name" && image_id
}
""",
    "pyxis": """\
find_pyxis() {
  command -v enroot > /dev/null && runtime=pyxis
}
fetch_pyxis() (
  if [ -n "$password" ]; then
    printf 'machine %s login AWS password %s\\n' "$registry" "$password" > login/.credentials
    export ENROOT_CONFIG_PATH="$PWD/login"
  fi
  watched enroot import --output image.sqsh "docker://$enroot_name"
)
""",
    "apptainer": """\
find_apptainer() {
  for runtime in apptainer singularity; do command -v $runtime > /dev/null && return; done
  return 1
}
fetch_apptainer() (
  mkdir -p scratch
  prefix=$(echo $runtime | tr a-z A-Z)
  export "${prefix}_CACHEDIR=$PWD/scratch" "${prefix}_TMPDIR=$PWD/scratch"
  [ -z "$password" ] || export "${prefix}_DOCKER_USERNAME=AWS" "${prefix}_DOCKER_PASSWORD=$password"
  watched $runtime --silent pull image.sif "docker://$name" && rm -rf scratch
)
""",
}

# A full disk would fail the host's own tests, and have the node blamed. A pull of root's is out of
# reach of the job's own signals, and sudo may not pass on one from its own process group.
_WATCHED = f"""\
watched() {{
  "$@" >&2 & pull=$!
  case $runtime in sudo*) cat > ../undo/{JOB_ID} << END
ps -ww -o args= -p $pull | grep -q 'docker.* pull ' || exit 0
sudo -n kill \\$(ps -o pid= --ppid $pull) $pull || ! ps -p $pull > /dev/null
END
  esac
  while ps -p $pull > /dev/null; do
    free=$(df -Pk . | awk 'NR == 2 {{ print $4 }}')
    if [ "${{free:-{LEAST_FREE_GIB << 20}}}" -lt {LEAST_FREE_GIB << 20} ]; then
      case $runtime in sudo*) sh ../undo/{JOB_ID};; *) kill $pull;; esac
      wait $pull
      return {_NO_ROOM}
    fi
    sleep 1
  done
  wait $pull
}}
"""

#: A registry that every node calls at once turns some away. Each waits a random while.
_PASSING = (
    "toomanyrequests|too many requests|rate exceeded|connection reset|unexpected EOF"
    "|TLS handshake timeout|(code|status):? (429|50[0234])"
)

_FETCH = f"""\
fetch() {{
  for longest in 4 16 64 64 ''; do
    fetch_$kind 2> said; status=$?
    cat said >&2
    [ $status != 0 ] && [ -n "$longest" ] && grep -Eqi '{_PASSING}' said || return
    rm -rf scratch image.*
    sleep $((1 + $(od -An -N1 -tu1 /dev/urandom) % longest))
  done
}}
fetch
if [ $status != 0 ] && [ $status != {_NO_ROOM} ] && [ -n "$region" ]; then
  if password=$(aws ecr get-login-password --region "$region"); then
    fetch
  fi
fi
rm -rf login said ../undo/{JOB_ID}
[ $status = 0 ] || rm -rf scratch image.*
exit $status
"""

#: By the words of the runtime, the registry or the AWS CLI. The first that fits is taken.
_REMEDIES = (
    (
        r"no space left",
        "Make room on the node, or launch with a larger --volume-size.",
    ),
    (
        r"dial tcp|i/o timeout|no such host|connection refused|unreachable|Client\.Timeout"
        r"|context deadline|could not (?:connect|resolve)|failed to connect|connect timeout",
        "Give the nodes a route to the registry: NAT, or for ECR the endpoints of ecr.api, "
        "ecr.dkr and S3.",
    ),
    (r"aws: (?:command )?not found", "Install the AWS CLI on the nodes, or log in there first."),
    (r"too ?many ?requests|rate limit|code: 429", "The registry limits pulls. Copy it to ECR."),
    (r"no matching manifest", "Build the image for the nodes' architecture."),
    (
        r"manifest unknown|not found|no such file|error code: 404",
        "Check the image's name and tag, or that the file is on every node.",
    ),
    (
        r"denied|unauthori[sz]ed|not authorized|credentials|forbidden|error code: 40[13]",
        "Check the image's name. For ECR, let the nodes' role pull it; for another private "
        "registry, log in on the nodes first.",
    ),
)
_COMMANDS = ("docker", "sudo -n docker", "pyxis", "apptainer", "singularity")


@dataclass(frozen=True)
class Pulled:
    """A node that has the image."""

    #: One of the commands that we know, or "pyxis".
    runtime: str
    #: Docker's id of the image.
    image_id: str = ""
    has_gdrdrv: bool = False


def runtimes_for(reference: Reference, offered: Sequence[str]) -> list[str]:
    """Those of a launcher's runtimes that can run this image, in order of preference."""
    if not reference.is_file:
        return list(offered)
    needed = "apptainer" if reference.name.endswith(".sif") else "pyxis"
    return [name for name in offered if name == needed]


def pull_script(reference: Reference, runtimes: Sequence[str], workdir: str) -> str:
    """Uses the first of these runtimes that the node has. Docker keeps an image that it has."""
    values = {
        "name": str(reference),
        "registry": reference.registry,
        "enroot_name": reference.for_enroot,
        "region": reference.ecr_region or "",
        "password": "",
    }
    wanted = " or ".join(runtimes) or "Pyxis under --slurm"
    return (
        "# pull the image\nunset password\n"
        + "".join(f"{key}={shlex.quote(value)}\n" for key, value in values.items())
        # The runtime's mask shapes the folders that it adds to the image.
        + f"umask 022\ncd {shlex.quote(workdir)} && mkdir -p image undo && cd image &&\n"
        + "  mkdir -p -m 700 login || exit 1\n"
        + "".join(_RUNTIMES[name] for name in runtimes)
        + _WATCHED
        + f"for kind in {' '.join(runtimes)} ''; do [ -z \"$kind\" ] || find_$kind && break; done\n"
        + f'[ -n "$kind" ] || {{ echo "wanted {wanted}"; exit {_NO_RUNTIME}; }}\n'
        + 'echo "runtime $runtime"\n'
        + f"[ ! -e {NODE_ROOT}/dev/gdrdrv ] || echo gdrdrv\n"
        + ('head -c 1 "$name" > /dev/null\n' if reference.is_file else _FETCH)
    )


def read_pull(ending: str, output: str, errors: str) -> Pulled | Finding:
    """`ending` is the script's exit code, or else how it ended."""
    said = dict(line.partition(" ")[::2] for line in output.splitlines())
    if ending == "0" and said.get("runtime") in _COMMANDS:
        return Pulled(said["runtime"], printable(said.get("image", ""))[:80], "gdrdrv" in said)
    lines = tuple(printable(line).strip()[:400] for line in errors.splitlines() if line.strip())
    if ending == str(_NO_RUNTIME):
        wanted = printable(said.get("wanted", "a runtime"))[:80]
        return Finding(
            id="container-runtime-missing",
            severity="warning",
            summary=f"The image was not tested: {wanted} is missing or cannot be used.",
            remedy="Install it on the nodes, start it, and let the login user use it.",
            evidence=lines[-2:],
            action="retest",
            unproven=True,
        )
    cause = f": {lines[-1].rstrip('.')}" if lines else ""
    fitting = (remedy for words, remedy in _REMEDIES if re.search(words, cause, re.IGNORECASE))
    remedy = next(fitting, "Pull it on a node by hand, to see why.")
    if ending == str(_NO_ROOM):
        cause, remedy = f": under {LEAST_FREE_GIB} GiB of the disk was left", _REMEDIES[0][1]
    elif ending == "deadline":
        cause = f" in {format_duration(TIMEOUT)}"
        remedy = "Pull it on the nodes beforehand, or from a registry in their region."
    return Finding(
        id="container-pull-failed",
        severity="warning",
        summary=f"The image could not be pulled{cause}.",
        remedy=remedy,
        evidence=lines[-3:-1],
        action="retest",
        unproven=True,
    )
