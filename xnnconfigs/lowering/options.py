"""The arguments of one partitioner, checked and resolved against its registry."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from xnnconfigs.core.config import Technique
from xnnconfigs.core.errors import InputError
from xnnconfigs.lowering.prepare.quantizing import follows_plan
from xnnconfigs.lowering.prepare.request import Request
from xnnconfigs.quantization.gptq import rounded_with_feedback
from xnnconfigs.quantization.samples import Samples
from xnnconfigs.registry.selection import Selection


@dataclass(frozen=True)
class Options:
    selection: Selection
    versions: dict[str, str | None]
    request: Request
    strict: list[str] | bool
    per_op: bool
    split_weights: bool
    verbose: bool

    def __post_init__(self) -> None:
        for config in self.selection.configs:
            if follows_plan(config) and self.request.recipe and not self.selection.is_on(config):
                raise InputError(f"quantize cannot be met, since {self.selection.why_off(config)}.")
        if self.uses_gptq and not self.request.recipe:
            raise InputError("gptq rounds 4-bit weights, so it needs quantize.")

    @property
    def uses_gptq(self) -> bool:
        return any(c.body is rounded_with_feedback for c in self.selection.active(Technique))

    def without(self, configs: Iterable[str]) -> "Options":
        return replace(self, selection=self.selection.without(configs), strict=False, verbose=False)

    def with_samples(self, samples: Samples) -> "Options":
        return replace(self, request=replace(self.request, samples=samples))
