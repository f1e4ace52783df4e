"""Runs a lowered program against eager PyTorch, and finds the config behind a mismatch."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.core.config import Lowering, Policy, Rewrite, Upstream, names
from xnnconfigs.core.errors import InputError, LoweringWarning
from xnnconfigs.core.text import printable
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.pipeline import lower
from xnnconfigs.registry.order import BUILTIN, STOCK
from xnnconfigs.runtime import arm, toolchain
from xnnconfigs.runtime.calls import Call, Result
from xnnconfigs.runtime.cpus import cpu_named
from xnnconfigs.runtime.host import Host
from xnnconfigs.tools import inputs as samples
from xnnconfigs.tools.quantization import Accuracy, QuantizedModel

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32, _QUANTIZED = 2e-4, 5e-2
_KINDS = (Lowering, Upstream, Rewrite, Policy)


@dataclass(frozen=True)
class Check:
    """One call, and how it went."""

    label: str
    status: Literal["ok", "mismatch", "error", "crash", "skipped"]
    detail: str


@dataclass(frozen=True)
class Verification:
    """True if every check that could run holds."""

    checks: list[Check]
    culprit: str | None = None
    """The config whose switching off cures the fault."""
    accuracy: Accuracy | None = None
    """With `quantize`, this is against the float model, and the checks against the quantized."""

    def __bool__(self) -> bool:
        return all(check.status in ("ok", "skipped") for check in self.checks)

    def __str__(self) -> str:
        lines = [f"{check.status:9}{check.label}: {check.detail}" for check in self.checks]
        if self.culprit:
            lines.append(f"At fault: config {self.culprit}. With it disabled, all checks hold.")
        elif not self:
            lines.append("Switching configs off does not cure it, so look at the fallback kernels.")
        if self.accuracy:
            lines += str(self.accuracy).splitlines()
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class _Attempt:
    verification: Verification
    partitioner: ExtendedXnnpackPartitioner
    result: Result  # Of the first call.


def verify(
    program: ExportedProgram,
    inputs: Iterable[Any] = (),
    *,
    tolerance: float | None = None,
    cpu: str | None = None,
    progress: Callable[[str], object] = lambda step: None,
    **options: Any,
) -> Verification:
    """Compares `lower(program, **options)` with eager PyTorch, loaded as a phone loads it.

    It tries the example, each call in `inputs`, and both ends of each dynamic range. `tolerance`
    is a share of the largest output. `cpu` runs it on an emulated Arm: "neon", "dotprod", "i8mm"
    or "sme".
    """
    if cpu:
        cpu_named(cpu)
        toolchain.qemu()
        progress("readying the Arm runtime")
        toolchain.runner()
    calls = {}
    if (given := samples.example(program)) is not None:
        calls["example inputs"] = given
    calls |= {f"your inputs {n}": samples.flat(program, call) for n, call in enumerate(inputs, 1)}
    if not calls:
        raise InputError("the program has no example inputs, so give some")
    ends = dict(samples.range_ends(program, next(iter(calls.values()))))
    progress("running eager")
    wanted, skipped = _eager(program, calls, ends)
    calls = {label: call for label, call in (calls | ends).items() if label in wanted}
    settings = ExtendedXnnpackPartitioner(**options).new_job().settings
    form, exact = settings.request.quantize, next(iter(wanted.values()))
    if form:
        quantized = QuantizedModel(program, settings)
        wanted = dict(zip(calls, quantized.run(list(calls.values())), strict=True))
    rounds = form in ("int8", "int4") or any(map(fx.is_quantization, program.graph.nodes))
    if tolerance is None and rounds:
        tolerance = _QUANTIZED

    def attempt(off: list[str]) -> _Attempt:
        progress(f"lowering and running{f' with {len(off)} configs off' * bool(off)}")
        enable = [name for name in names(options.get("enable")) if name not in off]
        changed: dict[str, Any] = {
            "disable": [*names(options.get("disable")), *off],
            "enable": enable,
        }
        partitioner = ExtendedXnnpackPartitioner(**options | changed)
        results = _run(lower(program, partitioner).buffer, list(map(Call, calls.values())), cpu)
        pairs = zip(wanted.items(), results, strict=False)
        checks = [_check(label, result, outputs, tolerance) for (label, outputs), result in pairs]
        return _Attempt(Verification(checks + skipped), partitioner, results[0])

    def cures(off: list[str]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore", category=LoweringWarning):
                return bool(attempt(off).verification)
        except Exception:  # Some programs do not lower at all without a config.
            return False

    first = attempt([])
    verification = first.verification
    if not verification:
        verification = replace(verification, culprit=_culprit(first.partitioner, cures))
    if form and first.result.outputs:
        progress("quantizing each layer alone")
        layers = quantized.errors_by_layer(next(iter(calls.values())))
        accuracy = Accuracy.between(first.result.outputs[-len(exact) :], exact, layers)
        verification = replace(verification, accuracy=accuracy)
    return verification


def _run(buffer: bytes, calls: list[Call], cpu: str | None) -> list[Result]:
    if cpu:
        return arm.run(buffer, calls, cpu)
    with Host() as host:
        return host.run(buffer, calls)


def _eager(
    program: ExportedProgram, calls: dict[str, list[Any]], ends: dict[str, list[Any]]
) -> tuple[dict[str, list[Any]], list[Check]]:
    module, wanted, skipped = copy.deepcopy(program.module()), {}, []
    for label, leaves in (calls | ends).items():
        args, kwargs = program.call_spec.in_spec.unflatten(copy.deepcopy(leaves))
        try:
            with torch.no_grad():
                wanted[label] = copy.deepcopy(tree_leaves(module(*args, **kwargs)))
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            if label in calls:
                raise InputError(f"eager PyTorch rejects {label}: {reason}") from error
            skipped.append(Check(label, "skipped", f"eager rejects the made-up inputs: {reason}"))
    return wanted, skipped


def _check(label: str, result: Result, wanted: list[Any], tolerance: float | None) -> Check:
    if result.outputs is None:
        return Check(label, "crash" if result.crashed else "error", result.error)
    worst = 0.0
    outputs = result.outputs[len(result.outputs) - len(wanted) :]  # Mutated inputs come first.
    for index, (got, expected) in enumerate(zip(outputs, wanted, strict=True)):
        if expected is None or isinstance(expected, str):
            continue
        got, expected = torch.as_tensor(got), torch.as_tensor(expected)
        if got.shape != expected.shape:
            shapes = f"shape {list(got.shape)}, not {list(expected.shape)}"
            return Check(label, "mismatch", f"output {index} has {shapes}")
        error = _error(got.double(), expected.double())
        allowed = _TOLERANCES.get(expected.dtype, _FLOAT32) if tolerance is None else tolerance
        if error > (allowed if expected.is_floating_point() else 0):
            return Check(
                label, "mismatch", f"output {index} is off by {error:.1e} of its largest value"
            )
        worst = max(worst, error)
    return Check(label, "ok", f"error {worst:.1e}")


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the largest ordinary value. Fills such as finfo.min count on their own."""
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    sizes = expected.abs()
    scale = sizes.where(sizes < 1e9, 0).max().clamp(min=1e-6)
    errors = ((got - expected).abs() / sizes.maximum(scale))[differs]
    return errors.nan_to_num(math.inf, math.inf).max().item()


def _culprit(
    partitioner: ExtendedXnnpackPartitioner, cures: Callable[[list[str]], bool]
) -> str | None:
    """Bisects the configs that fired. Plugins come first, and what others build on comes last."""
    fired = [c for c in partitioner.registry.configs if partitioner.report.fired[c.name]]
    fired.sort(key=lambda c: (c.plugin in (BUILTIN, STOCK), _KINDS.index(type(c))))
    suspects = [config.name for config in fired]
    low, high = 0, 1
    while not cures(suspects[:high]):  # Few are off at first, as the fallback kernels are slow.
        if high >= len(suspects):
            return None
        low, high = high, min(2 * high, len(suspects))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if cures(suspects[:middle]) else (middle, high)
    return suspects[high - 1] if suspects else None
