"""Two layers of stories110M's shape through ExecuTorch's llama exporter."""

import json

import pytest
import torch
from executorch.examples.models.llama.export_llama_lib import build_args_parser
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.extension.llm.export.config.llm_config import LlmConfig

import xnnconfigs
from tests.helpers import kernels, runner
from xnnconfigs.compat.llama import build_manager
from xnnconfigs.llama import lower_llama

PARAMS = {
    "dim": 768,
    "multiple_of": 32,
    "n_heads": 12,
    "n_layers": 2,
    "norm_eps": 1e-5,
    "vocab_size": 512,
}


@pytest.mark.parametrize("custom_op", [[], ["--use_sdpa_with_kv_cache"]])
@pytest.mark.slow
def test_stories(tmp_path, custom_op):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    torch.save(construct_transformer(ModelArgs(**PARAMS)).state_dict(), tmp_path / "model.pth")
    flags = ["-c", str(tmp_path / "model.pth"), "-p", str(tmp_path / "params.json"), *custom_op]
    flags += "-X -kv -qmode 8da4w --group_size 128 -d fp32".split()
    config = LlmConfig.from_args(build_args_parser().parse_args(flags))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    buffer = lower_llama(config, partitioner).buffer

    run, eager = runner(buffer), build_manager(config).model
    for start, count in ((0, 9), (9, 20), (29, 1), (30, 1)):
        tokens, at = torch.randint(512, (1, count)), torch.tensor([start])
        with torch.no_grad():
            wanted = eager(tokens, {"input_pos": at})
        # One rounding that differs in an 8-bit activation moves every later value a little.
        assert (run(tokens, at)[0] - wanted).abs().max() < 0.03 * wanted.abs().max()
    assert partitioner.report.delegates == 4
    assert partitioner.report.fired["cached_attention"] == 2
    # Five in each layer: queries, keys and values merge, and gate and up are too wide to.
    assert partitioner.report.fired["quantized_product"] == 11
    assert not any(name.startswith("llama::") for name in kernels(buffer))
    assert run(name="get_max_context_len") == [128]
