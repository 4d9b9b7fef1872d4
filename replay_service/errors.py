"""The error that reaches a user as one message and no traceback."""


class UserError(Exception):
    """A file, an option or the machine is at fault, and the message says which and why."""
