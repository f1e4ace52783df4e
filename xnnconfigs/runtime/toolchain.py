"""Builds runner.cpp against ExecuTorch's aarch64 wheel, once, into the user's cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import platformdirs
from filelock import FileLock

from xnnconfigs.core.errors import InputError, unknown

_COMPILER = "aarch64-linux-gnu-g++"
_SOURCE = Path(__file__).with_name("runner.cpp")
_LIBRARIES = ("threadpool", "backend_xnnpack", "kernels_optimized", "kernels_quantized")


def qemu() -> str:
    """The emulator's path. Raises an error that says what to install, if anything is missing."""
    name = os.environ.get("XNNCONFIGS_QEMU", "qemu-aarch64")
    packages = {name: "qemu-user", _COMPILER: "g++-aarch64-linux-gnu"}
    missing = [program for program in packages if not shutil.which(program)]
    if missing:
        install = " ".join(packages[program] for program in missing)
        raise InputError(
            f"running on Arm needs {' and '.join(missing)}. "
            f"On Debian or Ubuntu: sudo apt-get install {install}"
        )
    return name


def qemu_version() -> int:
    """The emulator's major version."""
    return int(_run(qemu(), "--version").partition(" version ")[2].partition(".")[0])


def c_library() -> Path:
    """The folder of the cross compiler's libc."""
    return Path(_run(_COMPILER, "-print-file-name=libc.so.6").strip()).resolve().parent


def runner() -> Path:
    version = metadata.version("executorch").partition("+")[0]
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XNNCONFIGS_CACHE") or platformdirs.user_cache_dir("xnnconfigs"))
    home = cache.resolve() / f"arm-{version}-{digest}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "arm.lock"):
        if not home.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _build(Path(scratch), version).rename(home)
    return home / "runner"


def build_counter(folder: Path) -> Path:
    """Compiles the qemu plugin that counts instructions."""
    if not shutil.which("cc"):
        raise InputError("counting instructions needs a C compiler named cc")
    version = f"-DAPI_VERSION={1 if qemu_version() < 9 else 2}"
    source, library = _SOURCE.with_name("count.c"), folder / "count.so"
    _run("cc", "-O2", "-shared", "-fPIC", version, source, "-o", library)
    return library


def _build(scratch: Path, version: str) -> Path:
    wheel_for_arm = ["--platform", "manylinux_2_28_aarch64", "--python-version", "3.11"]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    _run(*download, *wheel_for_arm, "--dest", scratch, f"executorch=={version}")
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wanted = ("executorch/include/", "executorch/lib/")
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(wanted)])
    built = scratch / "executorch"
    _run(
        *(_COMPILER, "-std=c++17", "-O1", _SOURCE, "-o", built / "runner"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        *("-isystem", built / "include"),
        *("-isystem", built / "include/executorch/runtime/core/portable_type/c10"),
        *("-L", built / "lib", "-Wl,-rpath,$ORIGIN/lib", "-Wl,--no-as-needed", "-lexecutorch"),
        *(f"-lexecutorch_{library}" for library in _LIBRARIES),
    )
    shutil.rmtree(built / "include")
    return built


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        telling = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise InputError(f"cannot build the Arm runner: {telling}")
    return done.stdout


def ready(cpu: str) -> None:
    """Says what is missing before the long work, and builds the runner if it is not there yet."""
    cpu_named(cpu)
    qemu()
    runner()


@dataclass(frozen=True)
class Cpu:
    model: str  # qemu's name for it, which decides the instruction set.
    part: int  # Its number in /proc/cpuinfo, which decides XNNPACK's tuning.


CPUS = {
    "neon": Cpu("cortex-a53", 0xD03),
    "dotprod": Cpu("cortex-a76", 0xD0B),
    "i8mm": Cpu("max,sme=off,sve128=on,pauth=off", 0xD47),
    "sme": Cpu("max,sve128=on,sme512=on,pauth=off", 0xD47),
}


def cpu_named(name: str) -> Cpu:
    if name not in CPUS:
        raise InputError(f"{unknown('cpu', name, CPUS)} There are {', '.join(CPUS)}.")
    return CPUS[name]
