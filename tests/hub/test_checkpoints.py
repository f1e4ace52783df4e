"""Checkpoints as people save them."""

import json

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup

from tests.helpers import runner
from tests.hub import models
from xnnconfigs import hub
from xnnconfigs.errors import InputError, LoweringError

pytestmark = pytest.mark.slow
IDS = torch.arange(5, 14)[None]
MASK = torch.ones_like(IDS)


def saved(model, folder):
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def test_missing_weights_and_lost_layers_are_errors(tmp_path):
    config = transformers.BertConfig(**models.TEXT | {"num_hidden_layers": 2})
    folder = saved(transformers.BertModel(config), tmp_path)
    with pytest.raises(InputError, match=r"such as classifier\.bias, so they would be random"):
        hub.export(folder, task="text-classification")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"num_hidden_layers": 1}))
    with pytest.raises(InputError, match="more layers than its config"):
        hub.export(folder)


def test_the_checkpoint_is_not_overwritten(cli, tmp_path):
    weights = saved(models.bert(), tmp_path) / "model.safetensors"
    before = weights.read_bytes()
    assert cli("export", tmp_path, "-o", weights)[0] == 2 and weights.read_bytes() == before


def test_a_lora_adapter_is_merged_into_its_base(tmp_path):
    base = type(models.bert()).from_pretrained(saved(models.bert(), tmp_path / "base"))
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    (got,) = runner(hub.export(tmp_path / "adapter").buffer)(IDS, MASK)
    torch.testing.assert_close(got, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_that_torchao_quantized_keeps_its_values(tmp_path):
    settings = transformers.TorchAoConfig(
        Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    )
    folder = saved(models.llama(), tmp_path / "float")
    model = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=settings)
    manager = hub.export(saved(model, tmp_path / "int4"), capacity=16)
    (got,) = runner(manager.buffer)(IDS, torch.arange(9))
    assert (got - model(IDS).logits[:, -1:]).norm() < 0.05 * got.norm()


def test_a_sentence_transformer_gives_its_own_embedding(tmp_path):
    encoder = saved(
        transformers.BertModel(transformers.BertConfig(**models.TEXT)), tmp_path / "bert"
    )
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32), modules.Dense(32, 8)]
    model = SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").eval()
    model.save(str(tmp_path / "whole"))
    config = tmp_path / "whole/config.json"  # As in all-mpnet-base-v2.
    config.write_text(config.read_text().replace("BertModel", "BertForMaskedLM"))
    run = runner(hub.export(tmp_path / "whole").buffer, "sentence_embedding")
    wanted = model({"input_ids": IDS, "attention_mask": MASK})["sentence_embedding"]
    torch.testing.assert_close(run(IDS, MASK)[0], wanted, rtol=1e-4, atol=1e-4)


def test_a_16_bit_decoder_calibrates_itself_and_a_ruined_one_is_not_written(cli, tmp_path):
    model = models.llama()
    layer = model.model.layers[0]
    for norm, linears in [
        (model.model.norm, [model.lm_head]),
        (layer.post_attention_layernorm, [layer.mlp.up_proj, layer.mlp.gate_proj]),
    ]:
        norm.weight.data[3] *= 4096
        for linear in linears:
            linear.weight.data[:, 3] /= 4096
    folder, output = saved(model.bfloat16(), tmp_path / "model"), tmp_path / "a.pte"
    command = "export", folder, "-o", output, "--capacity", 64, "--quantize", "int8"
    code, _, err = cli(*command, "--disable", "outlier_channels", "--max-loss", 0.1)
    assert code == 1 and "lm_head" in err and not output.exists()
    code, out, _ = cli(*command, "--keep-float", "*.o_proj", "--json")
    result = json.loads(out)
    assert code == 0 and result["accuracy"]["quality"]["loss"] < 0.01
    assert "through ExecuTorch's runner" in result["answer"]


def test_quantizing_does_not_switch_off_the_check_of_the_lowering():
    model = models.bert()
    model.classifier.register_forward_hook(lambda _, args, x: x + torch.compiler.is_exporting() * 9)
    with pytest.raises(LoweringError, match="differs from eager"):
        hub.export(model, quantize="float16")
