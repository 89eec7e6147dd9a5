"""The error that a user can mend."""


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""


class Interrupted(BaseException):
    """A signal ended a run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
