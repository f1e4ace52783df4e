"""The code that `export` prints runs as it stands, and gives what transformers gives."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests.hub import models
from tests.hub.families import FAMILIES

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}Q{{ m.content }}{% endfor %}A"
IMAGE = "import PIL.Image; image = PIL.Image.radial_gradient('L').convert('RGB')"
SOUND = "import numpy; audio = numpy.sin(numpy.arange(3000.0) ** 1.3).astype('float32')"


def printed(cli, folder, model, processor, *options):
    model.eval().requires_grad_(False).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    code, out, err = cli("export", folder / "model", "-o", folder / "a.pte", "--json", *options)
    assert code == 0, err
    return json.loads(out)["usage"]


def value_of(expression, before, script, folder):
    """In a process of its own, since the runners bring kernels that other tests must not see."""
    after = f"import torch; torch.save({expression}, {str(folder / 'result')!r})"
    subprocess.run([sys.executable, "-c", f"{before}\n{script}\n{after}"], check=True)
    return torch.load(folder / "result", weights_only=False)


def test_a_chat_follows_its_template_and_stops_at_the_capacity(cli, tmp_path):
    model, tokenizer = models.llama(), models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    script = printed(cli, tmp_path, model, tokenizer, "--capacity", 40, "--chunk", 8)
    prompt, answer = value_of("(prompt, answer)", "", script, tmp_path)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    wanted = model.generate(ids, max_length=41, do_sample=False)[0, ids.shape[1] :]
    assert answer.removesuffix("<end>") == tokenizer.decode(wanted, skip_special_tokens=True)


def test_a_translation_follows_the_generation_config(cli, tmp_path):
    model, tokenizer = models.t5(), models.tokenizer()
    model.generation_config.update(forced_bos_token_id=7, no_repeat_ngram_size=1)
    script = printed(cli, tmp_path, model, tokenizer, "--capacity", 12)
    ids = tokenizer("abc", return_tensors="pt").input_ids
    assert (
        value_of("ids", "text = 'abc'", script, tmp_path)
        == model.generate(ids, max_length=12)[0].tolist()
    )


def test_a_transcript_skips_suppressed_tokens_and_the_asr_runner_gets_its_form(cli, tmp_path):
    model = models.whisper()
    model.generation_config.update(suppress_tokens=list(range(1, 200)), begin_suppress_tokens=[0])
    extractor = transformers.WhisperFeatureExtractor(8, sampling_rate=3200, chunk_length=1)
    processor = transformers.WhisperProcessor(extractor, models.tokenizer())
    script = printed(cli, tmp_path, model, processor, "--capacity", 10)
    source, ids = value_of("(source, ids)", SOUND, script, tmp_path)
    assert ids[1:] == model.generate(source, max_new_tokens=9)[0].tolist()
    asr = """
program = Runtime.get().load_program(path.replace("a.pte", "a-asr.pte"))
states, = program.load_method("encoder").execute([source])
step = [torch.tensor([[1]]), states, torch.tensor([0])]
logits, = program.load_method("text_decoder").execute(step)
"""
    wanted = model(source, decoder_input_ids=torch.tensor([[1]])).logits
    torch.testing.assert_close(value_of("logits", SOUND, script + asr, tmp_path), wanted)


def test_texts_and_an_image_are_matched(cli, tmp_path):
    model, tokenizer = FAMILIES["CLIP"].built(), models.tokenizer()
    tokenizer.pad_token = "<end>"
    images = transformers.CLIPImageProcessor(size=32, crop_size=32)
    processor = transformers.CLIPProcessor(images, tokenizer)
    script = printed(cli, tmp_path, model, processor)
    before = f"{IMAGE}; text = ['a' * 99, 'bc']"
    words, inputs, got = value_of("(words, inputs, similarity)", before, script, tmp_path)
    wanted = model(**words, **inputs)
    torch.testing.assert_close(got, wanted.text_embeds @ wanted.image_embeds.T)
