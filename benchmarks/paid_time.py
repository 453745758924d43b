"""Prints the modelled seconds from the first SSH to the verdict, as `--dry-run` gives them."""

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.stages import modelled_seconds
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.model.options import VerifyOptions

SIZES = (2, 64, 512, 1000)
TARGETS = {"quick": 120, "standard": 600}


def row(level: str, instance_type: str, python: str | None = None) -> list[float]:
    """Seconds at each size."""
    hardware, options = KNOWN_HARDWARE[instance_type], VerifyOptions(python=python)
    return [modelled_seconds(Plan(level, options), hardware, nodes) for nodes in SIZES]


def main() -> None:
    """Print a Markdown table."""
    print("| Modelled s | Target |", " | ".join(f"{n:,} nodes" for n in SIZES), "|")
    print("|---" * (len(SIZES) + 2) + "|")
    for level, target in TARGETS.items():
        rows = {
            "p5.48xlarge": row(level, "p5.48xlarge"),
            "p5.48xlarge, with PyTorch": row(level, "p5.48xlarge", "python"),
            "slowest known type": list(map(max, *(row(level, name) for name in KNOWN_HARDWARE))),
        }
        for name, times in rows.items():
            print(f"| `{level}`, {name} | {target} |", " | ".join(f"{t:.0f}" for t in times), "|")


if __name__ == "__main__":
    main()
