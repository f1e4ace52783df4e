"""The command line's output: results on stdout, progress and one-line errors on stderr."""

import contextlib
import json
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NoReturn

from xnnconfigs.compat.versions import require_supported
from xnnconfigs.core.errors import (
    CheckError,
    ConfigFailure,
    InputError,
    LoweringError,
    LoweringWarning,
    StrictError,
    printable,
)
from xnnconfigs.core.progress import Progress
from xnnconfigs.report.model import FORMAT_VERSION

_HEARTBEAT_SECONDS = 15


class Exit(IntEnum):
    CHECK_FAILED = 1
    BAD_INPUT = 2
    LOWERING_FAILED = 3
    CRASHED = 4


def fail(message: object, code: Exit) -> NoReturn:
    line = printable(" ".join(str(message).split("\n\n")[0].split()))
    print(f"xnnconfigs: {line[:2000]}", file=sys.stderr)
    raise SystemExit(code)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"xnnconfigs: warning: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def working() -> Iterator[Progress]:
    """Yields the function that announces a step. Inside, nothing reaches stdout."""
    with reported(), stdout_to_stderr(), _progress() as say:
        yield say


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turns an error into one line and an exit code. XNNCONFIGS_DEBUG=1 keeps the traceback."""
    debug = os.environ.get("XNNCONFIGS_DEBUG") == "1"
    try:
        with warnings.catch_warnings():
            if not debug:
                warnings.simplefilter("ignore")
                warnings.simplefilter("once", LoweringWarning)
                warnings.simplefilter("once", ConfigFailure)
                warnings.showwarning = _show_warning  # catch_warnings puts it back.
                logging.getLogger("torch.utils._pytree").addFilter(lambda record: False)
            require_supported()
            yield
    except Exception as error:
        if debug:
            raise
        if isinstance(error, CheckError) and error.crashed:
            fail(error, Exit.CRASHED)
        if isinstance(error, StrictError | CheckError):
            fail(error, Exit.CHECK_FAILED)
        if isinstance(error, InputError):
            fail(error, Exit.BAD_INPUT)
        known = isinstance(error, LoweringError | ImportError)
        fail(error if known else f"failed: {type(error).__name__}: {error}", Exit.LOWERING_FAILED)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Models, plugins and native code may print, and stdout is for the result alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    start, done, latest = time.monotonic(), threading.Event(), [""]

    def say(step: str) -> None:
        """A count within a step, as in "rounding: weight 3 of 90", waits for the next beat."""
        is_new, latest[0] = step.partition(": ")[0] != latest[0].partition(": ")[0], step
        if is_new:
            show(step)

    def show(step: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {step}", file=sys.stderr, flush=True)

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            if latest[0]:
                show(f"still {latest[0]}")

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield say
    finally:
        done.set()


def print_json(**entries: object) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=2))


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


def quiet_transformers() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(not sys.stderr.isatty()))
