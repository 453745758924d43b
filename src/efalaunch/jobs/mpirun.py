"""Start ranks with Open MPI, over SSH between the nodes."""

from collections.abc import Collection

from efalaunch.jobs.detached import DetachedJob
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Command, Job, Member
from efalaunch.jobs.launcher import Launcher
from efalaunch.model.toolchain import Toolchain


class MpirunLauncher(Launcher):
    """Runs mpirun on a job's first node, under a key that exists for this run only."""

    needs_key = True

    def lacks(self, tools: Toolchain) -> list[str]:
        return [*super().lacks(tools), *([] if tools.mpirun else ["mpirun"])]

    def ranks(self, job: Job) -> Handle:
        workspace = self.workspace
        command = mpirun_command(job, workspace.marker(job.id), workspace.environment)
        return DetachedJob(workspace, job.id, job.nodes, command, job.timeout)


def mpirun_command(job: Job, marker: str, forwarded: Collection[str]) -> Command:
    """One app context for each run of nodes that are alike, which is usually one in all.

    `forwarded` names variables that mpirun takes from its own environment, which keeps their
    values out of the command. Interfaces are pinned, as Open MPI can hang when it tries 32
    addresses in one subnet; a name that a node lacks is fatal to the TCP transport, so that
    setting goes with each context.
    """
    lead = job.members[job.nodes[0]]
    folder = f"{lead.workdir}/jobs/{job.id}"
    interfaces = sorted({str(job.members[node].tools.interface) for node in job.nodes})
    argv = [str(lead.tools.mpirun), "--bind-to", "none", "-N", str(job.ranks_per_node)]
    if lead.tools.user == "root":
        argv.append("--allow-run-as-root")
    for name, value in _settings(lead, folder, interfaces, len(job.nodes)).items():
        argv += ["--mca", name, value]

    files = {"ssh_config": _ssh_config(job)}
    contexts = _contexts(job, marker, forwarded)
    for index, (nodes, context) in enumerate(contexts):
        addresses = [job.members[node].tools.address for node in nodes]
        argv += [":"] if index else []
        if len(contexts) == 1:
            files["hosts"] = "".join(f"{each} slots={job.ranks_per_node}\n" for each in addresses)
            argv += ["--hostfile", f"{folder}/hosts"]
        else:
            # Open MPI 5 cannot read a hostfile for each context.
            argv += ["-H", ",".join(f"{each}:{job.ranks_per_node}" for each in addresses)]
        argv += ["-np", str(len(nodes) * job.ranks_per_node)]
        if len(interfaces) > 1:
            argv += ["-x", f"OMPI_MCA_btl_tcp_if_include={job.members[nodes[0]].tools.interface}"]
        argv += context
    return Command(tuple(argv), files)


def _settings(lead: Member, folder: str, interfaces: list[str], nodes: int) -> dict[str, str]:
    """The MCA parameters of the whole job. From version 5 on, PRRTE starts it in place of ORTE."""
    prrte = not (lead.tools.mpi_version or "4.").startswith(("1.", "2.", "3.", "4."))
    settings = {
        "pml": "ob1",
        "btl": "tcp,self",
        # A killed mpirun leaves its session folder, so that goes where we clear up.
        "prte_tmpdir_base" if prrte else "orte_tmpdir_base": lead.workdir,
        "plm_rsh_args": f"-F {folder}/ssh_config",
        # Beyond 64 hosts Open MPI would have workers start each other, without this config.
        "plm_rsh_no_tree_spawn": "1",
        "plm_rsh_num_concurrent": str(max(128, nodes)),
    }
    # 5.0.11 crashes on a list of names. Unpinned, its daemons try each address in turn.
    if len(interfaces) == 1 or not prrte:
        settings["oob_tcp_if_include"] = ",".join(interfaces)
    if len(interfaces) == 1:
        settings["btl_tcp_if_include"] = interfaces[0]
    return settings


def _contexts(
    job: Job, marker: str, forwarded: Collection[str]
) -> list[tuple[list[str], tuple[str, ...]]]:
    lead = job.members[job.nodes[0]]
    groups: dict[tuple[str | None, tuple[str, ...]], list[str]] = {}
    for node, launch in job.launches.items():
        tools = job.members[node].tools
        environment = {
            **{key: value for key, value in launch.environment.items() if key not in forwarded},
            "NCCL_DEBUG_FILE": f"{job.members[node].workdir}/logs/{job.id}.%h.%p",
            "EFALAUNCH_JOB": marker,
        }
        words = [word for key, value in environment.items() for word in ("-x", f"{key}={value}")]
        words += [word for key in forwarded for word in ("-x", key)]
        words += launch.argv
        if tools.root != lead.tools.root:
            # A path means the same place on every node, so it is given as the first node sees it.
            words = (
                [w.replace(f"{tools.root}/", f"{lead.tools.root}/") for w in words]
                if tools.root
                else words
            )
        groups.setdefault((tools.interface, tuple(words)), []).append(node)
    return [(nodes, words) for (_, words), nodes in groups.items()]


def _ssh_config(job: Job) -> str:
    """Host keys go unchecked on this one hop: each node's proof comes over our own connection."""
    lines = []
    for node in job.nodes:
        member = job.members[node]
        lines += [f"Host {member.tools.address}", f"  Port {member.ssh_port}"]
        lines += [f'  User "{member.tools.user}"'] if member.tools.user else []
    lines += [
        "Host *",
        f"  IdentityFile {job.members[job.nodes[0]].workdir}/key",
        # For sites whose sshd does not read ~/.ssh/authorized_keys.
        *(f"  IdentityFile ~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")),
        "  BatchMode yes",
        "  ConnectTimeout 30",
        "  StrictHostKeyChecking no",
        "  UserKnownHostsFile /dev/null",
        "  LogLevel ERROR",
    ]
    return "\n".join(lines) + "\n"
