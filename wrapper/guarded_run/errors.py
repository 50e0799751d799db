"""The errors and exit codes that users meet."""

EXIT_RUN_AGAIN = 75
EXIT_GAVE_UP = 124
EXIT_USAGE = 125


class UsageError(ValueError):
    """Bad input. The message is one line that names the cause and the valid choices."""
