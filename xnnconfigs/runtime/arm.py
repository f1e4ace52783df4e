"""Runs a .pte on ExecuTorch's aarch64 runtime, under qemu. runner.cpp describes the two files."""

import io
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from xnnconfigs.core.dtypes import raw
from xnnconfigs.core.errors import warn
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import HANGS, POISON, Call, CallResult, as_file, crash
from xnnconfigs.runtime.toolchain import cpu_named

_NONE, _TENSOR, _INT, _DOUBLE, _BOOL, _TEXT = range(6)
_QEMU_FOR_SME = 10
_LOADER = "ld-linux-aarch64.so.1"
_CORES = "sys/devices/system/cpu"


def run(
    pte: bytes | Path,
    calls: Sequence[Call],
    cpu: str,
    cores: int | None = None,
    weights: Path | None = None,
    timeout: float | None = None,
    counter: str | None = None,
) -> list[CallResult]:
    """Makes the calls in turn on one default `Module`. A crash is the last result.

    `counter` is a qemu plugin that counts instructions, with its arguments.
    """
    processor, qemu = cpu_named(cpu), toolchain.qemu()
    runner, cores = toolchain.runner(), cores or os.cpu_count() or 1
    if cpu == "sme" and (version := toolchain.qemu_version()) < _QEMU_FOR_SME:
        warn(
            f"qemu {version} has no SME2, and may get SME's int8 matmuls wrong. "
            f"Name qemu {_QEMU_FOR_SME} or later in XNNCONFIGS_QEMU."
        )
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)  # qemu looks here first for any absolute path.
        (root / "proc").mkdir()
        (root / "proc/cpuinfo").write_text(_cpuinfo(processor.part, cores))
        (root / _CORES).mkdir(parents=True)
        for listing in ("possible", "present"):
            (root / _CORES / listing).write_text(f"0-{cores - 1}\n")
        (root / "calls").write_bytes(b"".join(map(_call, calls)))
        (root / "results").touch()
        command = [qemu, "-L", name, "-cpu", processor.model]
        command += ["-plugin", str(counter)] if counter else []
        for variable, value in ({} if counter else POISON).items():
            command += ["-E", f"{variable}={value}"]
        libraries = toolchain.c_library()
        command += [str(libraries / _LOADER), "--library-path", str(libraries)]
        command += [str(runner), str(as_file(pte, root)), "calls", "results"]
        command += [str(weights.resolve())] if weights else []
        try:
            done = subprocess.run(command, cwd=root, capture_output=True, timeout=timeout)
            log = done.stderr.decode(errors="replace")
            failure = crash(done.returncode, log) if done.returncode else None
        except subprocess.TimeoutExpired:
            log, failure = "", HANGS
        stream = io.BytesIO((root / "results").read_bytes())
    results = []
    while stream.tell() < len(stream.getbuffer()):
        results.append(_read_result(stream, log))
    if failure:
        results[len(calls) - 1 :] = [failure]
    return results


def _cpuinfo(part: int, cores: int) -> str:
    core = (
        "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x1\nCPU part\t: {part:#x}\nCPU revision\t: 0\n\n"
    )
    return "".join(core.format(number) for number in range(cores))


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _text(data: bytes) -> bytes:
    return _numbers(len(data)) + data


def _call(call: Call) -> bytes:
    values = b"".join(map(_value, call.inputs))
    return _text(call.method.encode()) + _numbers(len(call.inputs)) + values


def _value(value: object) -> bytes:
    if isinstance(value, torch.Tensor):
        return _numbers(_TENSOR) + _tensor(value)
    if isinstance(value, int):
        return _numbers(_BOOL if isinstance(value, bool) else _INT, value)
    if isinstance(value, float):
        return _numbers(_DOUBLE) + struct.pack("<d", value)
    if isinstance(value, str):
        return _numbers(_TEXT) + _text(value.encode())
    return _numbers(_NONE)


def _tensor(tensor: torch.Tensor) -> bytes:
    """As the Python runtime does, it keeps channels-last, and makes all else contiguous."""
    order = tuple(range(tensor.dim()))
    if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        order = (0, 2, 3, 1)
    header = _numbers(scalar_type_enum(tensor.dtype), tensor.dim(), *tensor.shape, *order)
    return header + _text(raw(tensor.detach().permute(order)))


def _read(stream: io.BytesIO, count: int = 1) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))


def _read_result(stream: io.BytesIO, log: str) -> CallResult:
    error, count = _read(stream, 2)
    if error:
        said = [line.partition("] ")[2] for line in log.splitlines() if line.startswith("E ")]
        return CallResult(error=f"error {error:#x}: {'; '.join(said[:3])}")
    return CallResult([_read_value(stream) for _ in range(count)])


def _read_value(stream: io.BytesIO) -> object:
    (tag,) = _read(stream)
    if tag == _TENSOR:
        return _read_tensor(stream)
    if tag == _DOUBLE:
        return struct.unpack("<d", stream.read(8))[0]
    if tag == _NONE:
        return None
    (number,) = _read(stream)
    return bool(number) if tag == _BOOL else number


def _read_tensor(stream: io.BytesIO) -> torch.Tensor:
    scalar_type, rank = _read(stream, 2)
    sizes, order = _read(stream, rank), _read(stream, rank)
    memory, dtype = bytearray(stream.read(*_read(stream))), get_scalar_type(scalar_type)
    flat = torch.frombuffer(memory, dtype=dtype) if memory else torch.empty(0, dtype=dtype)
    stored = flat.reshape([sizes[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(rank)])
