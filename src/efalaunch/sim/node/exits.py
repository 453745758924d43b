"""How a stand-in ends early."""


class ExitError(Exception):
    """Ends a stand-in with an exit code and a message on standard error."""

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(message)
        self.code = code
