"""The code that `export` prints runs as it stands, and gives what transformers gives."""

import json
import subprocess
import sys

import pytest
import timm
import torch
import transformers
from executorch.runtime import Runtime
from PIL import Image

from tests.hub import models
from tests.hub.families import FAMILIES
from xnnconfigs.runtime import pte

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}Q{{ m.content }}{% endfor %}A"
IMAGE = "import PIL.Image; image = PIL.Image.radial_gradient('L').convert('RGB').resize((40, 24))"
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


def listener(**settings):
    """It hears one second. Tokens from 290 on are timestamps."""
    torch.manual_seed(0)
    model = models.whisper(init_std=0.3)
    languages = {"lang_to_id": {"<|en|>": 240, "<|fr|>": 241}, "is_multilingual": True}
    tasks = {"task_to_id": {"translate": 242, "transcribe": 243}, "no_timestamps_token_id": 289}
    model.generation_config = transformers.GenerationConfig(
        **languages | tasks | settings, decoder_start_token_id=1, eos_token_id=0, pad_token_id=0
    )
    extractor = transformers.WhisperFeatureExtractor(8, sampling_rate=3200, chunk_length=1)
    return model, transformers.WhisperProcessor(extractor, models.tokenizer())


def test_a_transcript_of_any_length_is_generates_and_the_asr_runner_gets_its_prompt(cli, tmp_path):
    model, processor = listener(suppress_tokens=[*range(1, 200)], begin_suppress_tokens=[0])
    script = printed(cli, tmp_path, model, processor, "--capacity", 10)
    asr = """
program = Runtime.get().load_program(path.replace("a.pte", "a-asr.pte"))
states, sampled = program.load_method("encoder").execute([source])[0].clone(), [1]
while len(sampled) < len(ids):
    step = [torch.tensor([sampled[-1:]]), states, torch.tensor([len(sampled) - 1])]
    sampled.append(int(program.load_method("text_decoder").execute(step)[0].argmax()))
"""
    source, ids, sampled = value_of("(source, ids, sampled)", SOUND, script + asr, tmp_path)
    wanted = model.generate(source, max_new_tokens=6, task="transcribe")[0].tolist()
    assert ids == sampled and ids[2:4] == [243, 289] and ids[4:] == wanted
    audio, ids = value_of("(audio, ids)", SOUND.replace("3000", "8000"), script, tmp_path)
    whole = processor(audio, sampling_rate=3200, truncation=False, padding="longest")
    frames = torch.tensor(whole.input_features)
    wanted = model.generate(frames, max_new_tokens=7, task="transcribe", return_timestamps=True)
    assert ids == [token for token in wanted[0].tolist() if 0 < token < 289] and len(ids) > 6


def test_a_fixed_length_of_sound_refuses_seconds_and_one_file_is_one(cli, tmp_path):
    printed(cli, tmp_path, *listener(), "--capacity", 10, "--one-file", "--seconds", 1)
    assert [path.name for path in tmp_path.glob("*.pte")] == ["a.pte"]
    code, _, err = cli("export", tmp_path / "model", "-o", tmp_path / "b.pte", "--seconds", 5)
    assert code == 2 and "--seconds does not apply" in err


def test_a_reranker_shows_a_pair_and_keeps_to_its_batch(cli, tmp_path):
    model, tokenizer = models.bert(num_labels=1), models.tokenizer()
    tokenizer.pad_token = "<end>"
    script = printed(cli, tmp_path, model, tokenizer, "--batch", 2)
    texts = ["ab", "c", "def"], ["gh", "ijkl", "m"]
    got = value_of("logits", f"text, passage = {texts}", script, tmp_path)
    torch.testing.assert_close(
        got, model(**tokenizer(*texts, padding=True, return_tensors="pt")).logits
    )


def picture():
    return Image.radial_gradient("L").convert("RGB").resize((40, 24))


def test_a_picture_is_read(cli, tmp_path):
    model = FAMILIES["TrOCR"].built()
    processor = transformers.TrOCRProcessor(
        transformers.ViTImageProcessor(size=32), models.tokenizer()
    )
    script = printed(cli, tmp_path, model, processor, "--capacity", 12)
    pixels = processor(images=picture(), return_tensors="pt").pixel_values
    wanted = model.generate(pixels, max_length=12)[0].tolist()
    assert value_of("ids", IMAGE, script, tmp_path) == wanted


def test_a_click_gives_a_mask(cli, tmp_path):
    model = FAMILIES["SAM"].built()
    sizes = {"size": {"longest_edge": 32}, "pad_size": {"height": 32, "width": 32}}
    processor = transformers.SamProcessor(transformers.SamImageProcessor(**sizes))
    script = printed(cli, tmp_path, model, processor)
    inputs = processor(picture(), input_points=[[[[20, 12]]]], return_tensors="pt")
    logits, mask = value_of("(logits, mask)", IMAGE, script, tmp_path)
    wanted = model(inputs.pixel_values, inputs.input_points.float()).pred_masks
    assert mask.shape == (24, 40) and (logits - wanted).abs().max() < 1e-3 * wanted.abs().max()


def test_a_picture_of_any_size_is_enlarged_in_tiles(cli, tmp_path):
    model, processor = FAMILIES["Swin2SR"].built(), transformers.Swin2SRImageProcessor()
    script = printed(cli, tmp_path, model, processor)
    got, size = value_of("(reconstruction, result.size)", IMAGE, script, tmp_path)
    pixels = processor(picture(), do_pad=False, return_tensors="pt").pixel_values
    assert size == (80, 48)
    torch.testing.assert_close(got[..., :32, 32:64], model(pixels[..., :16, 16:32]).reconstruction)


def test_a_pose_is_found(cli, tmp_path):
    model, boxes = FAMILIES["ViTPose"].built(), [[[0, 0, 40, 24]]]
    processor = transformers.VitPoseImageProcessor(size={"height": 64, "width": 48})
    script = printed(cli, tmp_path, model, processor)
    heatmaps, (pose,) = value_of("(heatmaps, poses)", IMAGE, script, tmp_path)
    pixels = processor(picture(), boxes=boxes, return_tensors="pt").pixel_values
    wanted = model(pixels, dataset_index=torch.tensor([0])).heatmaps
    torch.testing.assert_close(heatmaps, wanted, rtol=1e-3, atol=1e-3)
    assert pose["keypoints"].shape == (17, 2)


def test_a_text_is_spoken_for_as_long_as_the_data_say(cli, tmp_path):
    model = FAMILIES["VITS"].built()
    script = printed(cli, tmp_path, model, models.tokenizer(), "--capacity", 40, "--seconds", 1)
    waveform = value_of("waveform", "text = 'hello there'", script, tmp_path)
    assert 0 < len(waveform) <= 2000 and waveform.std() > 0
    speak = Runtime.get().load_program(tmp_path / "a.pte").load_method("speak")
    model.noise_scale = model.noise_scale_duration = 0.0
    for length in (1, 6, 40):
        ids = torch.randint(300, (1, length))
        (got,) = speak.execute([ids, torch.tensor([0, 0, 0.5]), torch.tensor([1])])
        wanted = model(ids, speaker_id=1, speaking_rate=0.5).waveform
        assert (got - wanted).abs().max() < 1e-3 * wanted.abs().max()
    kernels = pte.needs((tmp_path / "a.pte").read_bytes()).kernels
    assert not [name for name in kernels if "conv" in name or "mm" in name]
    with pytest.raises(RuntimeError):  # Too slow for one second.
        speak.execute([ids, torch.tensor([0, 0, 0.01]), torch.tensor([1])])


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


def test_a_timm_checkpoint_gets_timms_own_transform(cli, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=5, zero_init_last=False).eval()
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    code, out, err = cli("export", tmp_path / "model", "-o", tmp_path / "a.pte", "--json")
    assert code == 0, err
    image, logits = value_of("(image, logits)", IMAGE, json.loads(out)["usage"], tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(logits, model(transform(image)[None]), rtol=1e-4, atol=1e-4)


def test_a_large_picture_is_read_with_transposed_keys(cli, tmp_path):
    torch.manual_seed(0)
    small = FAMILIES["TrOCR"].built()
    small.config.encoder.image_size = side = 23 * small.config.encoder.patch_size
    model = type(small)(small.config)
    model.generation_config = small.generation_config
    images = transformers.ViTImageProcessor(size=side)
    processor = transformers.TrOCRProcessor(images, models.tokenizer())
    script = printed(cli, tmp_path, model, processor, "--capacity", 12)
    pixels = processor(images=picture(), return_tensors="pt").pixel_values
    wanted = model.generate(pixels, max_length=12)[0].tolist()
    assert "transposed_decoder" in script and value_of("ids", IMAGE, script, tmp_path) == wanted
