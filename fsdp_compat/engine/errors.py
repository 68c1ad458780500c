"""The package's error and warning."""

import contextlib


class FsdpCompatError(RuntimeError):
    """A job cannot go on correctly. The message names the cause and the way out."""


class GuardError(FsdpCompatError):
    """The ranks disagree, or one is missing. Without the guard the job would hang or go silently wrong."""


class FsdpCompatWarning(UserWarning):
    """A patch could not be applied, or a setting was ignored or corrected."""


def error_like(kind: type[BaseException], message: str) -> FsdpCompatError:
    """An FsdpCompatError that `except kind` catches too, since a job may handle what the libraries raise."""
    members = {
        "__init__": BaseException.__init__,
        "__str__": BaseException.__str__,
        "__reduce__": lambda error: (FsdpCompatError, error.args),
    }
    for base in kind.__mro__:
        if issubclass(FsdpCompatError, base):
            break
        with contextlib.suppress(TypeError):  # a class that allows no subclass, or demands its own arguments
            bases = (base,) if issubclass(base, FsdpCompatError) else (base, FsdpCompatError)
            return type(base.__name__, bases, members)(message)
    return FsdpCompatError(message)
