"""Every exception derives from `Error` and from the built-in that fits it."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of everything that Falchion raises."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a value that cannot be used."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or an array's elements, have a type that cannot be used."""


class ConfigError(ArgumentError):
    """A `Config` is malformed, or cannot run this problem on this GPU."""


class DeviceError(Error, RuntimeError):
    """The driver, the GPU or a compiler is missing or has failed."""


class CompileError(DeviceError):
    """The compiler refused a kernel's source."""


class KernelError(DeviceError):
    """A kernel faulted while it ran."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """To end a message with. It is empty if no known name is close."""
    return "".join(f"; did you mean {guess!r}?" for guess in difflib.get_close_matches(str(name), known, 1))
