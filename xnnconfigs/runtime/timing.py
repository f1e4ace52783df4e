"""Times engines, each in a process of its own, so that their memory and threads stay apart."""

import atexit
import logging
import multiprocessing
import os
import pickle
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self, TypeVar

import psutil

from xnnconfigs.core.errors import CheckError

T = TypeVar("T")
K = TypeVar("K")
SPAWN = multiprocessing.get_context("spawn")
TURN_SECONDS = 0.25
_STATUS = Path("/proc/self/status")


def peak_bytes() -> int:
    """Returns the greatest resident memory that this process has had."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if _STATUS.exists():  # On Linux, ru_maxrss would include the parent's peak.
        return int(_STATUS.read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class _Baseline:
    seconds: float = 0.0
    bytes: int = 0


_EMPTY = _Baseline()


def start_loading() -> None:
    """An engine calls this after its imports. Its load time and its memory count from here."""
    with suppress(OSError):  # This resets Linux's peak to the present size.
        _STATUS.with_name("clear_refs").write_text("5")
    _EMPTY.seconds, _EMPTY.bytes = time.perf_counter(), peak_bytes()


def median_seconds(call: Callable[[], object], seconds: float = TURN_SECONDS) -> float:
    """Returns the median time of as many calls as fit into `seconds`, and of at least one."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _serve(pipe: Connection) -> None:
    """Messages are plain pickles, since torch would put its tensors into shared memory."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(2, 1)  # Native code may print.
    engine = None
    with suppress(EOFError):
        while True:
            function, arguments = pickle.loads(pipe.recv_bytes())
            result, error = None, ""
            try:
                if engine is None:
                    engine = function(*arguments)
                    result = time.perf_counter() - _EMPTY.seconds
                else:
                    result = function(engine, *arguments)
            except Exception as failure:
                error = " ".join(str(failure).split()) or type(failure).__name__
            pipe.send_bytes(pickle.dumps((result, error, peak_bytes() - _EMPTY.bytes)))


class EngineProcess:
    """A process that holds one engine, which `load(*arguments)` returns there."""

    def __init__(self, load: Callable[..., object], *arguments: object) -> None:
        self._pipe, remote = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve, args=(remote,), daemon=True)
        self._process.start()
        remote.close()
        atexit.register(self.close)  # A suspended process ignores the usual request to end.
        self._handle = psutil.Process(self._process.pid)
        self.peak_bytes = 0
        """The peak resident memory so far, less that of the process before it loaded."""
        self.load_seconds: float = self.ask(load, *arguments)  # type: ignore[assignment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def ask(self, function: Callable[..., T], *arguments: object) -> T:
        """Returns `function(engine, *arguments)`."""
        self._handle.resume()
        try:
            self._pipe.send_bytes(pickle.dumps((function, arguments)))
            result, error, self.peak_bytes = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError) as lost:
            raise CheckError("the runtime crashed", crashed=True) from lost
        if error:
            self.close()
            raise CheckError(error)
        self._handle.suspend()  # An idle thread pool spins, and would slow a peer.
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        atexit.unregister(self.close)


def in_turns(entrants: Mapping[K, Callable[[int], T]], rounds: int) -> dict[K, list[T]]:
    """Calls each with the round's number. They take turns, so that drift hits all alike."""
    results: dict[K, list[T]] = {name: [] for name in entrants}
    for number in range(rounds):
        for name, entrant in entrants.items():
            results[name].append(entrant(number))
    return results
