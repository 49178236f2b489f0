"""The error that ends a start."""


class StartError(Exception):
    """A start that cannot succeed as it was asked for. The message is one line, written for the user."""
