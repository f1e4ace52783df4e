"""The built-in configs. They are a plugin like any other, and import only the public API."""

import xnnconfigs
from xnnconfigs.configs import (
    activations,
    arithmetic,
    convolution,
    cost,
    folding,
    norms,
    pooling,
    products,
    quantized,
    reductions,
    rope,
    scalars,
    shapes,
    unbacked,
)
from xnnconfigs.configs.attention import cache, kernels, llama, sdpa


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[xnnconfigs.Config]:
    return [
        # Rewrites, in the order in which they run.
        unbacked.size_bounds,
        unbacked.dynamic_split,
        unbacked.nonzero,
        unbacked.bucketize,
        folding.constant_folding,
        quantized.quantized_linear,
        folding.fill_folding,
        folding.shared_work,
        llama.llama_ops,
        cache.kv_cache,
        sdpa.attention,
        unbacked.clamped_slice,
        norms.spelled_rms_norm,
        activations.spelled_gelu,
        rope.rope,
        products.flattened_linear,
        shapes.dynamic_expand,
        shapes.early_sizes,
        scalars.scalar_folding,
        # Lowerings.
        kernels.tiled_attention,
        kernels.cached_attention,
        quantized.quantized_product,
        products.linear,
        products.matmul,
        convolution.convolution,
        pooling.pooling,
        pooling.bilinear_resize,
        norms.layer_norm,
        norms.rms_norm,
        norms.group_norm,
        norms.instance_norm,
        norms.batch_norm,
        reductions.reduce,
        reductions.softmax,
        arithmetic.arithmetic,
        arithmetic.power,
        arithmetic.extremum,
        arithmetic.cast,
        activations.unary,
        activations.clamp,
        activations.activation,
        scalars.fill,
        shapes.reshape,
        shapes.permute,
        shapes.slicing,
        shapes.concat,
        shapes.pad,
        shapes.expand,
        # Policies.
        unbacked.bounded_sizes,
        cost.cost_rule,
    ]
