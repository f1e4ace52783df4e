"""Checkpoints as people save them."""

import json
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup

from tests.helpers import runner
from tests.hub import models
from tests.hub.families import FAMILIES
from xnnconfigs import hub
from xnnconfigs.errors import InputError, LoweringError
from xnnconfigs.hub.checkpoints import loading
from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint
from xnnconfigs.hub.tasks import Tasks
from xnnconfigs.registry.plugins import Registry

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
    code, _, err = cli(
        *command, "--disable", "outlier_channels", "--disable", "rotation", "--max-loss", 0.1
    )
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


@pytest.mark.parametrize(
    ("is_tied", "tokens", "settings"),
    [
        (True, 300, {"target_modules": ["q_proj", "lm_head"]}),
        (True, 300, {"target_modules": ["embed_tokens"]}),
        (True, 310, {"target_modules": ["embed_tokens"]}),
        (False, 310, {"modules_to_save": ["lm_head", "embed_tokens"]}),
        (True, 300, {"trainable_token_indices": [6, 7]}),
    ],
)
def test_a_merged_adapter_gives_what_peft_gives_unmerged(tmp_path, is_tied, tokens, settings):
    model = adapted(tmp_path, is_tied, tokens, **settings)
    loaded = loading.load(Checkpoint(str(tmp_path / "adapter")), Tasks.of(Registry()), None, False)
    ids = F.pad(IDS, (0, 1), value=tokens - 1)
    assert not loaded.missing_weights
    torch.testing.assert_close(loaded.model(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_cannot_be_merged_says_so(tmp_path):
    adapted(tmp_path, False, 300, alora_invocation_tokens=[5])
    with pytest.raises(InputError, match="cannot be merged"):
        hub.export(tmp_path / "adapter")


def adapted(folder, is_tied, tokens, **settings):
    config = transformers.LlamaConfig(**models.TEXT, tie_word_embeddings=is_tied)
    base = transformers.LlamaForCausalLM.from_pretrained(
        saved(transformers.LlamaForCausalLM(config), folder / "base")
    )
    base.resize_token_embeddings(tokens)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder / "adapter")
    return model


def test_load_gives_encodes_embedding_with_prompts_case_and_truncation(cli, tmp_path):
    encoder = saved(
        transformers.BertModel(transformers.BertConfig(**models.TEXT)), tmp_path / "bert"
    )
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32, include_prompt=False)]
    parts[0].tokenizer.pad_token = "<end>"
    prompts = {"prompts": {"query": "ask,", "document": "a"}, "default_prompt_name": "query"}
    SentenceTransformer(modules=parts, device="cpu", truncate_dim=8, **prompts).save(
        str(tmp_path / "whole")
    )
    settings = tmp_path / "whole/sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    code, out, err = cli("export", tmp_path / "whole", "-o", tmp_path / "a.pte", "--json")
    assert code == 0 and "document_embedding" in json.loads(out)["methods"], err
    library, texts = SentenceTransformer(str(tmp_path / "whole")), ["The Cat", "sat DOWN here"]
    for name in (None, "document"):
        got = hub.load(tmp_path / "a.pte")(texts, prompt_name=name)
        torch.testing.assert_close(
            got, torch.tensor(library.encode(texts, prompt_name=name)), rtol=1e-4, atol=1e-4
        )


def test_a_feature_extractor_is_found_where_the_auto_processor_wants_a_tokenizer(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(tmp_path)
    assert Checkpoint(str(tmp_path)).processor().loaded.sampling_rate == 8000


def test_an_image_processor_is_found_beside_a_tokenizer(tmp_path):
    saved(FAMILIES["TrOCR"].built(), tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    found = Checkpoint(str(tmp_path)).processor().loaded
    assert found.image_processor.size.height == 32 and len(found.tokenizer) == 300


def test_scales_that_the_model_would_drop_are_named(tmp_path):
    weights = saved(models.llama(), tmp_path) / "model.safetensors"
    scales = {
        "model.layers.0.mlp.up_proj.weight_scale": torch.ones(1),
        "value_head.bias": torch.ones(1),
    }
    save_file(load_file(weights) | scales, weights, {"format": "pt"})
    with pytest.raises(
        InputError, match=r"does not read: model.layers.0.mlp.up_proj.weight_scale\. "
    ):
        hub.export(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (
            "config.json",
            '{"model_type": "llama", "quantization": {"bits": 4, "group_size": 64}}',
            "MLX",
        ),
        ("model.gguf", "GGUF", "GGUF format"),
    ],
)
def test_other_formats_are_named(name, contents, words, tmp_path):
    models.llama().config.save_pretrained(tmp_path)
    (tmp_path / name).write_text(contents)
    with pytest.raises(InputError, match=words):
        hub.export(tmp_path)


def test_a_revision_is_recorded_as_the_commit_that_it_names(monkeypatch):
    monkeypatch.setattr(
        Checkpoint, "file", lambda self, name: Path("models--a--b/snapshots/12ab", name)
    )
    assert Checkpoint("a/b", revision="main").commit() == "12ab"
