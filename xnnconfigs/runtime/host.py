"""Runs a .pte on this machine, in another process, so that a native crash is only a result."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch

from xnnconfigs.runtime.calls import HANGS, POISON, Call, CallResult, as_file, crash


class Host:
    """A worker process, which starts at the first run, and again after a crash."""

    def __init__(self, poisoned: bool = True) -> None:
        self._environment = POISON if poisoned else {}
        self._worker: subprocess.Popen[str] | None = None
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.release()
        self._log.close()

    def release(self) -> None:
        """Ends the worker, and so frees the file that it has loaded."""
        if self._worker:
            self._worker.kill()  # It may still be starting, and has nothing to save.
        self._stop()

    def run(
        self,
        pte: bytes | Path,
        calls: Sequence[Call],
        etdump: Path | None = None,
        weights: Path | None = None,
        resumes: bool = False,
        timeout: float | None = None,
    ) -> list[CallResult]:
        """Makes the calls in turn on one loaded file. A crash is the last result.

        With `resumes`, the file of the last run stays loaded, with its state.
        """
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            request = {
                "program": str(as_file(pte, folder)),
                "calls": [vars(call) for call in calls],
                "weights": weights and str(weights),
                "resumes": resumes,
                "etdump": str(etdump or ""),
                "libraries": sorted(torch.ops.loaded_libraries),  # They may hold kernels.
            }
            torch.save(request, folder / "request")
            start = time.monotonic()
            survived = self._serve(name, timeout)
            is_late = timeout is not None and time.monotonic() - start >= timeout
            done = (folder / str(number) for number in range(len(calls)))
            results = [CallResult(**torch.load(path)) for path in done if path.exists()]
        if not survived:
            exit_code = self._stop()
            self._log.seek(0)
            results[len(calls) - 1 :] = [HANGS if is_late else crash(exit_code, self._log.read())]
        return results

    def start(self) -> "subprocess.Popen[str]":
        """It takes seconds, which can pass while the caller lowers."""
        self._worker = self._worker or subprocess.Popen(
            [sys.executable, "-m", "xnnconfigs.runtime.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._environment,
            text=True,
        )
        return self._worker

    def _serve(self, folder: str, timeout: float | None) -> bool:
        worker = self.start()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(folder, file=worker.stdin, flush=True)
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, worker.kill)
        timer.daemon = True  # A signal during its start must not keep this process from ending.
        timer.start()
        try:
            return bool(worker.stdout.readline())
        finally:
            timer.cancel()

    def _stop(self) -> int:
        worker, self._worker = self._worker, None
        if worker is None:
            return 0
        worker.communicate()  # It ends with its input.
        return worker.returncode
