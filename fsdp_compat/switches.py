"""Turns on the tools that an environment variable asks for."""


def apply() -> None:
    """Called on import, after the patches are applied."""
