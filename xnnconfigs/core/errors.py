"""Our errors and our warning. Users import them from xnnconfigs.errors."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """What the user gave is wrong: a name, a number, a file."""


class LoweringError(RuntimeError):
    """The program cannot be lowered as asked."""


class StrictError(LoweringError):
    """An op or module named in `strict=` fell outside the delegate."""


class CheckError(LoweringError):
    """The file is wrong, does not run, or is over the loss limit. It is not written."""

    def __init__(self, message: str, crashed: bool = False) -> None:
        super().__init__(message)
        self.crashed = crashed


class PluginError(LoweringError):
    """A plugin is broken, or clashes with another."""


class LoweringWarning(UserWarning):
    """The file was written, but may not run, or not as the program does."""


class ConfigFailure(RuntimeWarning):
    """A built-in config raised. Its edits are undone, so the file is right, and may be slower."""


def warn(message: str) -> None:
    warnings.warn(printable(message), LoweringWarning, stacklevel=3)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A sentence that rejects `name` and suggests what was meant."""
    by_lower_case = {k.lower(): k for k in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""
    return f"Unknown {kind} {name!r}.{hint}"


def flag(option: str) -> str:
    """Returns an option's name as the command line spells it."""
    return f"--{option.replace('_', '-')}"


@contextmanager
def blamed_on(who: str, doing: object) -> Iterator[None]:
    """Names the plugin whose code raised."""
    try:
        yield
    except LoweringError:
        raise
    except Exception as error:
        raise PluginError(f"{who} failed {doing}: {type(error).__name__}: {error}") from error


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
