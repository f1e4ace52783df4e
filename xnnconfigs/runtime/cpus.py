"""The Arm processors that can be emulated."""

from dataclasses import dataclass

from xnnconfigs.core.errors import InputError, unknown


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
