"""The rewrites that the benchmark models rely on. One that moves to a wrong phase stops firing."""

import pytest

import xnnconfigs
from benchmarks import models, vision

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
