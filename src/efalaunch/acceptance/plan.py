"""What a run has been asked to do."""

from dataclasses import dataclass, field

from efalaunch.model.options import Level, VerifyOptions

#: Bad nodes are replaced in batches, at most this many times in a run.
MAX_WAVES = 5
#: A job's deadline is under this many seconds unless --test-timeout sets it.
_LONGEST_DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Plan:
    """The stages that apply, the estimate and the deadline all follow from this."""

    level: Level
    options: VerifyOptions = field(default_factory=VerifyOptions)
    #: The specs of --conda.
    conda: str | None = None
    #: The image is known to have PyTorch. Only the estimate needs this: a run looks for itself.
    image_has_pytorch: bool = False
    #: How many bad nodes may be replaced.
    replacements: int = 0
    #: Remove the bad nodes that are left, if at least this many others pass together.
    min_good: int | None = None
    #: See `Backend.confined`.
    confined: bool = False

    @property
    def thorough(self) -> bool:
        """Whether it looks for the node at fault, as every level but quick does."""
        return self.level != "quick"

    @property
    def longest_job(self) -> float:
        """The most seconds that one benchmark can take."""
        return self.options.test_timeout or _LONGEST_DEFAULT_TIMEOUT
