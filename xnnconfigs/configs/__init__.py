"""The built-in configs. They register as any plugin does."""

import xnnconfigs
from xnnconfigs.configs import cost_rule
from xnnconfigs.configs.attention import lowerings, sdpa
from xnnconfigs.configs.decompositions import (
    dynamic_resize,
    embedding_bag,
    enlarging,
    fourier,
    istft,
    masked_writes,
    nms,
    pad_roll,
    planes,
    rnn,
    sampling,
    searchsorted,
    sliding_windows,
    sort,
    static_gather,
    stft,
    volumes,
)
from xnnconfigs.configs.fusions import gelu, moe, qkv, rms_norm, rope, rope_merging
from xnnconfigs.configs.kv_cache import cached_sdpa, fp16, int8, llama, stacked_layers
from xnnconfigs.configs.ops import (
    activation,
    arithmetic,
    conv,
    fill,
    flip_repeat,
    matmul,
    min_max,
    norm,
    pool,
    reduce,
    resize,
    shape,
    strided,
    upsample,
    where,
)
from xnnconfigs.configs.passes import (
    canonical,
    constant_folding,
    cse,
    fill_folding,
    flattening,
    float64,
    frames,
    index_folding,
    memory_format,
    row_hoisting,
    scalars,
)
from xnnconfigs.configs.quantized import (
    activations,
    convolutions,
    embeddings,
    linears,
    quantize,
    rotated,
)
from xnnconfigs.configs.sizes import (
    clamped_slices,
    data_dependent,
    dynamic_sizes,
    empty_tensors,
    unmerge_axes,
)
from xnnconfigs.configs.techniques import gptq, outliers, ranges, rotation
from xnnconfigs.configs.winograd.lowering import winograd_convolution
from xnnconfigs.configs.winograd.rewrite import winograd as winograd_rewrite


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[xnnconfigs.Config]:
    return [
        # Rewrites. Each names its phase, and within a phase they run in this order.
        # Canonicalize.
        data_dependent.constant_items,
        sliding_windows.strided_writes,
        sliding_windows.strided_views,  # These two read strides, which the others change.
        data_dependent.size_bounds,  # Before anything replaces a node that makes a size.
        nms.nms_count,
        canonical.canonical_axes,
        data_dependent.dynamic_split,
        canonical.canonical_slices,  # It takes the splits that are left.
        canonical.no_ops,  # A split may give a slice of a whole axis.
        canonical.canonical_scalars,
        canonical.kept_axes,
        data_dependent.nonzero,
        empty_tensors.empty_results,
        masked_writes.index_fill,
        searchsorted.bucketize,
        # Expose: the linears inside larger ops must be in sight before they are quantized.
        moe.experts,  # It reads the sort and the histc that `sorting` replaces.
        sort.sorting,
        rnn.recurrent_layers,
        embedding_bag.embedding_bag,
        flattening.flattened_linear,
        # Fold.
        constant_folding.constant_folding,  # The others need their scales as constants.
        activations.static_quantization,  # Else its linears would become weight-only.
        linears.quantized_linear,
        embeddings.quantized_embedding,
        embeddings.stray_dequantization,  # It takes what those two have left.
        frames.early_float,
        frames.frame_folding,  # It needs the cast at the frame's start.
        convolutions.batch_norm_folding,
        # Quantize.
        quantize.quantize,
        # Simplify.
        unmerge_axes.unmerged_axes,
        fill_folding.fill_folding,
        where.settled_choices,  # `fill_folding` settles conditions.
        cse.shared_work,  # Last, so that the fusions see one mask for all layers.
        # Fuse.
        llama.llama_ops,  # These three give the cache writes that `kv_cache` reads.
        stacked_layers.cache_layers,
        fp16.half_cache,
        cached_sdpa.kv_cache,
        sdpa.attention,  # It takes the attention that `kv_cache` has left.
        clamped_slices.clamped_slice,  # `kv_cache` reads such a slice of a cache.
        rms_norm.spelled_rms_norm,
        gelu.spelled_gelu,
        rope.rope,
        # Clean up.
        dynamic_sizes.dynamic_expand,
        dynamic_sizes.early_sizes,
        row_hoisting.early_row,
        qkv.merged_linears,  # `early_row` gives it linears of one row.
        qkv.merged_sums,
        rope_merging.merged_rope,  # It needs the slices that those two make.
        index_folding.index_folding,  # A stored mask would no longer show its limits.
        winograd_rewrite,
        # Decompose.
        stft.stft,
        istft.istft,
        fourier.fourier_transforms,
        planes.complex_arithmetic,  # It takes what those three have left.
        nms.nms,
        sampling.multinomial,
        sampling.noise,
        volumes.volume_pooling,
        enlarging.whole_factor_resize,
        dynamic_resize.dynamic_resize,  # It takes what that one has left.
        masked_writes.masked_write,
        sort.order_statistics,
        sliding_windows.image_patches,
        pad_roll.fixed_moves,
        static_gather.fixed_indices,
        where.finite_comparisons,
        # Legalize: the fusions read a number in its canonical form, and these change that.
        empty_tensors.empty_selections,
        scalars.scalar_folding,
        float64.exact_numbers,
        memory_format.contiguous_operands,
        # Lowerings.
        lowerings.tiled_attention,
        lowerings.cached_attention,
        int8.cache_codes,
        moe.joined_rows,
        linears.quantized_product,
        linears.weight_only_product,
        embeddings.table_rows,
        convolutions.quantized_convolution,
        convolutions.static_convolution,
        rotated.rotated_channels,
        activations.static_linear,
        activations.fake_quantize,
        matmul.linear,
        matmul.matmul,
        conv.convolution,
        winograd_convolution,
        pool.pooling,
        resize.bilinear_resize,
        resize.antialiased_resize,
        enlarging.enlarged_pixels,
        upsample.upsample_nearest,
        upsample.pixel_shuffle,
        min_max.adaptive_max_pool,
        min_max.extreme,
        norm.layer_norm,
        norm.rms_norm,
        norm.group_norm,
        norm.instance_norm,
        norm.batch_norm,
        reduce.reduce,
        reduce.variance,
        reduce.softmax,
        reduce.log_softmax,
        arithmetic.arithmetic,
        arithmetic.power,
        arithmetic.extremum,
        arithmetic.cast,
        activation.unary,
        activation.clamp,
        activation.activation,
        activation.softplus,
        activation.mish,
        where.finite_where,
        where.blend,
        fill.fill,
        shape.reshape,
        shape.permute,
        shape.slicing,
        shape.concat,
        shape.pad,
        shape.expand,
        flip_repeat.flip,
        flip_repeat.repeat,
        strided.unfold,
        strided.restrided,
        # Techniques of quantization.
        outliers.outlier_channels,
        rotation.rotation,  # It keeps the float channels that `outlier_channels` has picked.
        gptq.gptq,
        ranges.static_int8,
        ranges.half_math,
        # Policies.
        data_dependent.bounded_sizes,
        cost_rule.cost_rule,
    ]
