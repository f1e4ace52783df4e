"""Why a node stays outside the delegate."""

import warnings
from enum import StrEnum

from xnnconfigs.core.errors import ConfigFailure, PluginError, printable


class Cause(StrEnum):
    """The kind of a refusal. The report groups by it."""

    DTYPE = "dtype"
    MIXED_DTYPES = "mixed-dtypes"
    RANK = "rank"
    EMPTY = "empty-tensor"
    DATA_DEPENDENT_SIZE = "data-dependent-size"
    UNBOUNDED_SIZE = "unbounded-size"
    DYNAMIC_SHAPE = "dynamic-shape"
    SYMBOLIC_ARGUMENT = "symbolic-argument"
    ARGUMENT = "argument"
    QUANTIZATION = "quantization"
    SWITCHED_OFF = "switched-off"
    NO_CONFIG = "no-config"
    COST = "cost"
    UNKNOWN = "unknown"


_ADVICE = {
    Cause.DTYPE: "Compute it in float32 or float16 if it is costly; index work is usually cheap.",
    Cause.MIXED_DTYPES: "Cast the operands to one dtype in the model.",
    Cause.RANK: "Merge axes, so that no tensor has more than 6.",
    Cause.EMPTY: "Keep the tensor non-empty; if it always is, say so with torch._check(n >= 1).",
    Cause.DATA_DEPENDENT_SIZE: "Use ExtendedXnnpackPartitioner with its bounded_sizes config.",
    Cause.UNBOUNDED_SIZE: "Bound the size with torch._check, or with size_bounds=.",
    Cause.DYNAMIC_SHAPE: "Export with fewer dynamic axes.",
    Cause.SYMBOLIC_ARGUMENT: "Make the argument a fixed number, or accept the fallback.",
    Cause.ARGUMENT: "Use arguments that the config supports, or accept the fallback.",
    Cause.QUANTIZATION: "Use a form from docs/quantization.md, or pass quantize=.",
    Cause.SWITCHED_OFF: "Switch the config on.",
    Cause.NO_CONFIG: "If it is costly, install or write a plugin for it.",
    Cause.COST: "Nothing: the fallback is the cheaper way.",
    Cause.UNKNOWN: "Read the config's check, or report the model.",
}


class Refusal(Exception):
    """A config's answer that it cannot lower a node. Raise it or return it."""

    def __init__(self, reason: str, cause: Cause = Cause.ARGUMENT, advice: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.cause = cause
        self.advice = advice or _ADVICE[cause]


class Failure(Refusal):
    """What an exception in a built-in config becomes. It costs speed, and not the lowering."""

    def __init__(self, config: str, error: Exception) -> None:
        while isinstance(error, PluginError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        said = " ".join(str(error).split())[:200]
        advice = "The file is right without it. Please report the model."
        super().__init__(f"it raised {type(error).__name__}: {said}", Cause.UNKNOWN, advice)
        warnings.warn(printable(f"The config {config} failed: {self.reason}"), ConfigFailure, 2)
