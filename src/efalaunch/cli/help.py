"""A command's help under headings, and hints for flags that it does not have."""

from typing import Any

import typer
from typer.core import TyperCommand

#: By options class, or by a field's name where a class needs several. Others are under "Options".
HEADINGS = {
    "LaunchOptions": "What to launch",
    "KeepOptions": "What becomes of the cluster",
    "TargetOptions": "Someone else's cluster",
    "JudgeOptions": "Judging",
    "VerifyOptions": "Tests",
    "HealthOptions": "What to judge, and whom to tell",
    "WatchOptions": "Watching",
    "RepairTests": "Tests",
    "AccessOptions": "Reaching the nodes",
    "AwsOptions": "AWS account",
    "Output": "Output",
    **dict.fromkeys(
        ("zone", "placement_group", "capacity_reservation", "spot", "wait"), "Capacity"
    ),
    **dict.fromkeys(("subnet", "security_group", "instance_profile"), "Your own network"),
    **dict.fromkeys(("ttl", "max_cost"), "What becomes of the cluster"),
    **dict.fromkeys(("thresholds", "strict", "waive", "baseline"), "Judging"),
}

#: What the AWS CLI and other launchers call our flags.
_OTHER_NAMES = {
    "--type": ("--instance-type", "--instance-types", "--instance", "-t"),
    "--count": ("--instance-count", "--node-count", "--nodes", "--num-nodes", "--size", "-n", "-N"),
    "--ami": ("--image", "--image-id", "--ami-id"),
    "--name": ("--cluster", "--cluster-name"),
    "--zone": ("--availability-zone", "--az"),
    "--capacity-reservation": ("--capacity-block", "--reservation"),
    "--instance-profile": ("--iam-instance-profile", "--role"),
    "--ssh-key": ("--key", "--key-name", "--identity-file", "-i"),
    "--ssh-user": ("--user",),
    "--hosts": ("--hostfile",),
    "--json": ("--output",),
}


class HelpfulCommand(TyperCommand):
    """Lists its flags under headings, and suggests the flag that was meant."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
                if parameter.param_type_name == "argument":
                    heading = "Arguments"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        separated = "--" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if hasattr(error, "option_name"):
                self._add_hint(error, ctx.command_path, separated)
            raise

    def _add_hint(self, error: Any, path: str, separated: bool) -> None:
        flags = {
            flag for each in self.params if not getattr(each, "hidden", False) for flag in each.opts
        }
        meant = [f for f, others in _OTHER_NAMES.items() if error.option_name in others]
        if not separated and any("COMMAND" in (each.metavar or "") for each in self.params):
            error.possibilities = None
            error.message += f"\nPut `--` before the command, like `{path} NAME -- nvidia-smi -L`."
        elif flags.intersection(meant):
            error.possibilities = meant
