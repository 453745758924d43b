"""Whether one node's log of one job proves that it used EFA."""

from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.util.text import name_list


def faults_in(
    node: str, log: HostEvidence, hardware: Hardware | None, *, split: bool
) -> list[Finding]:
    """What the log shows to be wrong with the node, however the job ended."""

    def fault(id: str, summary: str, remedy: str) -> Finding:
        return Finding(
            id=id,
            severity="error",
            summary=summary,
            remedy=remedy,
            nodes=(node,),
            evidence=log.proof[:3],
            action="fix",
            blames=True,
        )

    if log.transport not in ("efa", "unknown"):
        used = name_list(sorted(log.providers - {"efa"}) or sorted(log.networks)) or log.transport
        remedy = "Check the aws-ofi-nccl plugin and `fi_info -p efa` on it."
        id = "socket-fallback" if "Socket" in log.networks else "not-efa"
        return [fault(id, f"NCCL used {used}, not EFA.", remedy)]
    faults = []
    if hardware and log.nic_counts and min(log.nic_counts) < hardware.efa_devices:
        summary = f"NCCL found {min(log.nic_counts)} of {hardware.efa_devices} EFA devices."
        faults.append(fault("efa-missing", summary, "Check that it was launched with every EFA."))
    # Outside a split test NCCL may rightly route a few channels through a distant device.
    needed = log.net_channels if split else min(1, log.net_channels)
    if hardware and hardware.gpudirect and log.gdr_channels < needed:
        summary = "NCCL sent network traffic without GPUDirect RDMA."
        faults.append(fault("gdr-disabled", summary, "Check its EFA and NVIDIA drivers."))
    return faults


def gap_in(log: HostEvidence | None, ranks: int, hardware: Hardware | None) -> str:
    """What a pass still needs from the log of a job that crossed nodes; "" if nothing."""
    if log is None:
        return "its NCCL log could not be gathered"
    if log.transport != "efa" or log.efa_processes < ranks:
        return f"{log.efa_processes} of its {ranks} ranks logged the efa provider"
    if log.completed < ranks:
        return f"{log.completed} of its {ranks} ranks logged that NCCL was ready"
    if not log.net_channels:
        return "it logged no channel over the network"
    # Up to 1.5 the plugin prints no count, and the probe's count of devices stands alone.
    counted = not (log.plugin_version or "").startswith(tuple(f"1.{n}." for n in range(6)))
    if hardware and counted and not log.nic_counts:
        return "it did not log how many EFA devices it found"
    return ""
