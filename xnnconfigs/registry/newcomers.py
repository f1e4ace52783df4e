"""Built-ins that came after the first release give way to plugins, which may be older."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xnnconfigs.core.config import Config, Lowering, Upstream
from xnnconfigs.registry.order import BUILTIN, STOCK

_PREFIX = f"{BUILTIN}."
_FIRST_RELEASE = """
    activation arithmetic attention batch_norm bilinear_resize bounded_sizes bucketize
    cached_attention cast clamp clamped_slice concat constant_folding convolution cost_rule
    dynamic_expand dynamic_split early_row early_sizes expand extremum fill fill_folding
    flattened_linear group_norm instance_norm kv_cache layer_norm linear llama_ops matmul
    nonzero pad permute pooling power quantized_linear quantized_product reduce reshape rms_norm
    rope scalar_folding shared_work size_bounds slicing softmax spelled_gelu spelled_rms_norm
    tiled_attention unary
""".split()


def is_newcomer(config: Config) -> bool:
    return config.plugin == BUILTIN and config.name not in _FIRST_RELEASE


def plain_name(name: str) -> str:
    """The name that a built-in has when no plugin has taken it."""
    return name.removeprefix(_PREFIX)


def with_names_ceded(builtins: Sequence[Config], offered: Iterable[Config]) -> tuple[Config, ...]:
    """The built-ins, with a prefix on each newcomer's name that a plugin uses for its own."""
    wanted = {config.name for config in offered if config.overrides != config.name}
    ceded = wanted & {config.name for config in builtins if is_newcomer(config)}
    if not ceded:
        return tuple(builtins)

    def renamed(name: str) -> str:
        return _PREFIX + name if name in ceded else name

    return tuple(
        replace(config, name=renamed(config.name), requires=tuple(map(renamed, config.requires)))
        for config in builtins
    )


def ceded_ops(configs: Iterable[Config]) -> set[object]:
    """The ops that a plugin lowers, and that no built-in of the first release took."""
    lowered: set[object] = set()
    ours: set[object] = set()
    for config in configs:
        if config.plugin == BUILTIN and not is_newcomer(config):
            ours.update(config.ops)
        elif config.plugin not in (BUILTIN, STOCK) and isinstance(config, Lowering | Upstream):
            lowered.update(config.ops)
    return lowered - ours
