"""The rewrites that the benchmark models rely on. One that moves to a wrong phase stops firing."""

import pytest

import xnnconfigs
from benchmarks import models, vision
from tests.hub.families import FAMILIES
from xnnconfigs.hub import run
from xnnconfigs.hub.request import ExportRequest
from xnnconfigs.hub.task import Shortcuts, Sizes

pytestmark = pytest.mark.slow
FIRED = {
    "minilm": {"attention": 6, "early_sizes": 1},
    "whisper": {"attention": 4, "scalar_folding": 4},
    "dinov2": {"attention": 12},
    "distilgpt2": {"attention": 6, "flattened_linear": 24, "spelled_gelu": 6},
    "swin": {"attention": 7, "fixed_moves": 10, "index_folding": 15, "scalar_folding": 12},
    "unet": {"fixed_moves": 14},
    "conformer": {"attention": 16, "scalar_folding": 48, "settled_choices": 16},
}


@pytest.mark.parametrize("name", FIRED)
def test_a_benchmark_model_keeps_its_rewrites(name):
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    partitioner.prepare((models.ENCODERS | vision.MODELS)[name]("sdpa").export())
    assert {config: partitioner.report.fired[config] for config in FIRED[name]} == FIRED[name]


LLAMA = {"kv_cache": 3, "cached_attention": 1, "rope": 2, "early_row": 1}
MERGED = {"spelled_rms_norm": 3, "merged_linears": 2, "merged_rope": 1}
QUANTIZED = {"rotation": 1, "gptq": 8, "quantized_product": 5}
DECODERS = {
    "a decoder with a cache": ("Llama", {}, LLAMA | MERGED),
    "a mixture of experts": ("Qwen3-MoE", {}, LLAMA | {"experts": 2, "joined_rows": 2}),
    "a quantized decoder": (
        "Llama",
        {"quantize": "int4", "max_loss": 1e9},
        LLAMA | MERGED | QUANTIZED,
    ),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_keeps_its_rewrites(name):
    family, options, wanted = DECODERS[name]
    plain = Shortcuts(prefix_cache=False)  # Its own buffers would count as caches.
    request = ExportRequest(
        FAMILIES[family].built(), None, None, Sizes(64, logits=3), options, shortcuts=plain
    )
    fired = run.export(request, lambda step: None).report.fired
    assert {config: fired[config] for config in wanted} == wanted
