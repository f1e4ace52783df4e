"""Two-layer decoders from transformers, over prefill and decode."""

import pytest
import torch
import transformers
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import xnnconfigs
from tests.helpers import kernels, runner

SIZES = {
    "vocab_size": 50,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
WINDOW = {"head_dim": 8, "sliding_window": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
CAPACITY = 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "implementations"),
    [
        ("llama", {}, {}),
        ("gemma2", WINDOW, {"attn_implementation": "eager"}),
        ("mixtral", EXPERTS, {}),
        ("qwen2_moe", QWEN | {"num_experts_per_tok": 2}, {"experts_implementation": "batched_mm"}),
        ("gpt_oss", WINDOW | EXPERTS, {}),
    ],
)
def test_it_matches_eager_and_reads_what_it_sees(kind, settings, implementations):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, **implementations).eval()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    tokens, length = torch.randint(50, (1, 40)), Dim("length", max=16)
    wanted = model.requires_grad_(False)(tokens).logits
    program = TorchExportableModuleForDecoderOnlyLM(model, 1, CAPACITY).export(
        input_ids=tokens[:, :3].clone(),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(strict=["linear", "softmax"])
    buffer = xnnconfigs.lower(program, partitioner).buffer
    run, spans = runner(buffer), ((0, 9), (9, 25), (25, 26), (26, 39), (39, 40))
    got = [run(tokens[:, a:b].clone(), torch.arange(a, b))[0] for a, b in spans]
    torch.testing.assert_close(torch.cat(got, 1), wanted, rtol=1e-4, atol=1e-4)

    report = partitioner.report
    assert kernels(buffer).count("aten::index_put_") == 4
    reads = {"filled length", "window"} if "sliding_window" in settings else {"filled length"}
    assert {cache.read for cache in report.caches} == reads
    if "num_experts_per_tok" in settings:
        assert report.fired["experts"] == 4
    else:
        assert report.delegates == 3
