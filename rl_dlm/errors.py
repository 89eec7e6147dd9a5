"""The error that a user can mend."""


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""
