"""Why NCCL did not use EFA inside an image, or did not run, and how to mend the image."""

import re
from collections.abc import Sequence
from posixpath import basename, dirname

from efalaunch.containers.survey import Plugin, Survey
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list

_INSTALL = (
    "In the Dockerfile run the EFA installer (`efa_installer.sh -y --skip-kmod --skip-limit-conf "
    "--no-verify`), put /opt/amazon/ofi-nccl/lib and /opt/amazon/efa/lib on LD_LIBRARY_PATH, and "
    "set NCCL_NET_PLUGIN=ofi."
)
_ENTRYPOINT = "If its entrypoint does that, give the same as --env: the entrypoint is not run."
_ORDINARY = {"NCCL_NET": ("libfabric", "aws libfabric", "ofi"), "FI_PROVIDER": ("efa",)}

#: By the words of a rank's exception: the finding, the cause and the remedy.
_RAISED = (
    (
        r"driver on your system is too old|driver version is insufficient|Error 80[34]:",
        "container-cuda-mismatch",
        "the nodes' driver cannot run its CUDA",
        "Use a PyTorch built for a CUDA that `nvidia-smi` on the nodes allows, or a newer AMI.",
    ),
    (
        r"no kernel image is available",
        "container-failed",
        "its PyTorch has no code for these GPUs",
        "Use a PyTorch built for this generation of GPU, with a newer CUDA.",
    ),
    (
        r"without NCCL|not compiled with CUDA",
        "container-failed",
        "its PyTorch is a build for CPUs",
        "Install a build for CUDA, or name the interpreter that has one as --container-python.",
    ),
    (
        r"Found no NVIDIA driver|No CUDA GPUs are available",
        "container-failed",
        "it was given no GPU",
        "Pyxis gives GPUs only to an image with `ENV NVIDIA_VISIBLE_DEVICES=all "
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility`. Look also for CUDA_VISIBLE_DEVICES in it.",
    ),
)


def why_ranks_raised(errors: Sequence[str]) -> Finding | None:
    """The fault of the image's PyTorch that one of these exceptions shows, if any does."""
    for words, id, cause, remedy in _RAISED:
        if error := next((each for each in errors if re.search(words, each)), None):
            return Finding(
                id=id,
                severity="error",
                summary=f"The image cannot use the GPUs: {cause}.",
                remedy=remedy,
                evidence=(error,),
                action="fix",
            )
    return None


def first_complaint(log_text: str) -> str:
    """The first warning of aws-ofi-nccl's in a log. Those after it follow from it."""
    found = re.search(r"NCCL WARN (NET/OFI .{1,300})", log_text)
    return found[1].strip() if found else ""


def why_not_efa(
    survey: Survey, log: HostEvidence, loaded: Sequence[str], complaint: str = ""
) -> Finding:
    """`log` is of ranks that were not on EFA, and `loaded` the plugins that they had mapped."""
    used = name_list(sorted(log.providers - {"efa"}) or sorted(log.networks)) or "no network"
    id, cause, remedy, evidence = _cause(survey, log, loaded, complaint)
    return Finding(
        id=id,
        severity="error",
        summary=f"In the image NCCL used {used}, not EFA: {cause}.",
        remedy=remedy,
        evidence=evidence,
        action="fix",
    )


def _cause(
    survey: Survey, log: HostEvidence, loaded: Sequence[str], complaint: str
) -> tuple[str, str, str, tuple[str, ...]]:
    plugins = survey.plugins or ()
    aws = sorted((p for p in plugins if p.is_aws), key=lambda p: not _is_asked_for(p, survey))
    others = [plugin.path for plugin in plugins if not plugin.is_aws]
    settings = tuple(f"{name}={value}" for name, value in survey.settings.items())
    if setting := _rules_out_efa(survey):
        return "container-not-efa", f"{setting} rules it out", "Remove that setting.", ()
    if re.match(r"NET/OFI Failed to \w+ CUDA", complaint):
        # The installer's plugin asks for this name, and PyTorch's packages have only numbered ones.
        remedy = (
            "Make libcudart.so, in a folder on LD_LIBRARY_PATH, a link to the libcudart.so.N that "
            "PyTorch uses. Or build aws-ofi-nccl against that CUDA."
        )
        cause = "its plugin finds no CUDA runtime that it can use"
        return "container-cuda-mismatch", cause, remedy, (complaint, *loaded)
    if log.plugin_version or survey.plugins is None:
        cause = "its plugin started, but not on EFA" if log.plugin_version else "see its log"
        remedy = f"libfabric and rdma-core have to be builds with the efa provider. {_INSTALL}"
        return "container-not-efa", cause, remedy, tuple(filter(None, (complaint, *loaded)))
    if not aws:
        evidence = tuple(f"{path} is another network's plugin" for path in others)
        return "container-no-plugin", "it has no aws-ofi-nccl plugin", _INSTALL, evidence
    plugin, major = aws[0], (survey.cuda or "").partition(".")[0]
    if "libcudart" in plugin.error and plugin.cuda and major not in ("", str(plugin.cuda)):
        cause = f"its plugin was built for CUDA {plugin.cuda}, and its PyTorch has CUDA {major}"
        remedy = f"Build aws-ofi-nccl against CUDA {major}, or use a newer EFA installer."
        return "container-cuda-mismatch", cause, remedy, (plugin.error,)
    mend = _on_the_path(plugin, survey)
    # NCCL may have unloaded a plugin that it could not use.
    rivals = (p.path for p in plugins if not p.is_aws and (p.is_chosen or p.path in loaded))
    if rival := next(rivals, None):
        whose = "HPC-X" if "hpcx" in rival else "another network"
        cause = f"{whose}'s plugin is found before AWS's"
        return "container-plugin-shadowed", cause, mend, (rival, plugin.path, *settings)
    if survey.wanted_error.startswith(f"{survey.wanted}: cannot open"):
        cause = f"the loader finds no {survey.wanted}, though the image has {plugin.path}"
        return "container-plugin-off-path", cause, mend, settings
    if error := plugin.error or survey.wanted_error:
        remedy = f"Put what it needs on LD_LIBRARY_PATH. {_INSTALL}"
        return "container-plugin-broken", "its plugin cannot be loaded", remedy, (error, *settings)
    remedy = f"Its NCCL may be too old or too new for the plugin. {_INSTALL}"
    return "container-not-efa", "NCCL did not take its plugin", remedy, (plugin.path, *settings)


def _is_asked_for(plugin: Plugin, survey: Survey) -> bool:
    return basename(plugin.path) == basename(survey.wanted)


def _rules_out_efa(survey: Survey) -> str:
    if survey.settings.get("NCCL_NET_PLUGIN", "").lower() == "none":
        return "NCCL_NET_PLUGIN=none"
    for name, ordinary in _ORDINARY.items():
        value = survey.settings.get(name, "")
        named = not set(value.lower().removeprefix("^").split(",")).isdisjoint(ordinary)
        # A list after ^ names what not to use.
        if value and named == value.startswith("^"):
            return f"{name}={value[:60]}"
    return ""


def _on_the_path(plugin: Plugin, survey: Survey) -> str:
    """The Dockerfile's line that makes NCCL find this plugin first."""
    line = f"ENV LD_LIBRARY_PATH={dirname(plugin.path)}:/opt/amazon/efa/lib:$LD_LIBRARY_PATH"
    if not _is_asked_for(plugin, survey):
        short = basename(plugin.path).removeprefix("libnccl-net-").removesuffix(".so")
        line += f" NCCL_NET_PLUGIN={plugin.path if short == 'libnccl-net' else short}"
    return f"Add `{line}` to the Dockerfile. {_ENTRYPOINT}"
