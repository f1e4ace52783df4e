"""Each task, from a folder to a file, which then runs as ExecuTorch's runners would run it."""

import json
import subprocess
import sys

import pytest
import torch
from executorch.extension.pybindings.portable_lib import _load_for_executorch

from tests.hub import models
from xnnconfigs import hub

pytestmark = pytest.mark.slow
GENERATE = """
import json, sys, torch
from executorch.extension.llm import runner
path, tokenizer, image, result = sys.argv[1:]
pieces, settings = [], runner.GenerationConfig(echo=False, max_new_tokens=6, temperature=0.0)
if image:
    parts = [runner.make_text_input("ab"), runner.make_image_input(torch.load(image))]
    parts.append(runner.make_text_input("c"))
    runner.MultimodalRunner(path, tokenizer).generate(parts, settings, pieces.append)
else:
    runner.TextLLMRunner(path, tokenizer).generate("abcdefghijk", settings, pieces.append)
json.dump(pieces, open(result, "w"))
"""


def exported(make, folder, **options):
    """The model, and its file under a default Module, whose methods share no memory."""
    torch.manual_seed(0)
    model = make().eval()
    model.save_pretrained(folder / "model")
    models.tokenizer().save_pretrained(folder / "model")
    manager = hub.export(folder / "model", folder / "model.pte", **options)
    assert any(plan.delegates for plan in manager.executorch_program.execution_plan)
    return model.requires_grad_(False), _load_for_executorch(str(folder / "model.pte"))


def generated(folder, image=""):
    """In a process of its own, since the runners bring kernels that other tests must not see."""
    files = [folder / "model.pte", folder / "model" / "tokenizer.json", image, folder / "out.json"]
    subprocess.run([sys.executable, "-c", GENERATE, *map(str, files)], check=True)
    return "".join(json.loads(files[-1].read_text()))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_language_model_answers_through_the_llm_runner(tmp_path):
    model, module = exported(models.llama, tmp_path, capacity=32, chunk=8, logits=3)
    assert module.run_method("get_max_context_len") == [32]
    ids = models.tokenizer()("abcdefghijk", return_tensors="pt").input_ids
    wanted = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    assert generated(tmp_path) == models.tokenizer().decode(wanted)
    assert (tmp_path / "tokenizer.json").is_file()


def test_a_text_classifier_takes_any_batch_and_length(tmp_path):
    model, module = exported(models.bert, tmp_path, batch=3, capacity=40)
    for shape in ((1, 1), (3, 40)):
        ids, mask = torch.randint(300, shape), torch.ones(shape, dtype=torch.long)
        mask[-1, 30:] = 0
        close(module.forward([ids, mask])[0], model(ids, mask).logits)


def test_an_image_classifier_takes_any_batch(tmp_path):
    model, module = exported(models.vit, tmp_path)
    for batch in (1, 4):
        images = torch.randn(batch, 3, 16, 16)
        close(module.forward([images])[0], model(images).logits)


@pytest.mark.parametrize("make", [models.t5, models.whisper])
def test_an_encoder_decoder_shares_no_buffer_between_its_methods(tmp_path, make):
    model, module = exported(make, tmp_path, capacity=16)
    source = torch.randint(300, (1, 11)) if make is models.t5 else torch.randn(1, 8, 20)
    ids = torch.randint(300, (1, 16))
    wanted = model(source, decoder_input_ids=ids).logits
    cross = module.run_method("encoder", [source])
    for start, end in ((0, 3), (3, 4), (4, 15), (15, 16)):
        step = [ids[:, start:end].clone(), torch.arange(start, end), *cross]
        close(module.run_method("text_decoder", step)[0], wanted[:, end - 1 : end])


def test_an_image_text_model_answers_through_the_multimodal_runner(tmp_path):
    model, module = exported(models.idefics, tmp_path, capacity=32)
    images = torch.randn(3, 3, 16, 16)
    images[1] = 0  # The model drops it as padding.
    features = torch.cat(list(model.get_image_features(images[None]).pooler_output))
    close(module.run_method("vision_encoder", [images])[0], features.reshape(1, -1, 32))

    torch.save(images[:1].clone(), tmp_path / "image.pt")
    first, second, last = models.tokenizer()("abc").input_ids
    ids = torch.tensor([[first, second, *[299] * (features.numel() // 64), last]])
    wanted = model.generate(ids, pixel_values=images[None, :1], max_new_tokens=6, do_sample=False)
    answer = models.tokenizer().decode(wanted[0, ids.shape[1] :])
    assert generated(tmp_path, tmp_path / "image.pt") == answer
