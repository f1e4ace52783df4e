"""The Python that `export` prints. It runs the file as transformers would run the model."""

from collections.abc import Sequence
from typing import Any

from xnnconfigs.hub import images
from xnnconfigs.hub.decoders import decoding
from xnnconfigs.hub.plan import Subject

WEIGHTS = "{weights}"
"""Where the argument for a .ptd goes."""
_LOAD = f"""\
import torch, transformers
from executorch.runtime import Runtime
program = Runtime.get().load_program(path{WEIGHTS})
processor = transformers.AutoProcessor.from_pretrained(folder)"""
_RUNNER = f"""\
import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner = TextLLMRunner(path, folder{WEIGHTS})"""
_CHAT = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)"""
_GENERATE = """\
pieces = []
settings = GenerationConfig(echo=False, max_new_tokens=64, temperature=0.0{bos})
runner.generate(prompt, settings, pieces.append)
answer = "".join(pieces)"""
_PICTURE_CHAT = """\
import transformers
from executorch.extension.llm import runner
model = runner.MultimodalRunner(path, folder{weights})
# `image` is a PIL image, and `text` a question about it.
processor = transformers.AutoProcessor.from_pretrained(folder{settings})
content = [{{"type": "image", "image": image}}, {{"type": "text", "text": text}}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": content}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
before, *_, after = processor.decode(inputs["input_ids"][0]).split(str(processor.image_token))
pixels = runner.make_image_input(inputs["pixel_values"].reshape({shape}).contiguous())
parts, pieces = [runner.make_text_input(before), pixels, runner.make_text_input(after)], []
settings = runner.GenerationConfig(echo=False, max_new_tokens=64, temperature=0.0)
model.generate(parts, settings, pieces.append)
answer = "".join(pieces)"""
_DECODE = """\
def logits_after(ids, start):
    step = [torch.tensor([ids[start:]]), torch.arange(start, len(ids)), *cross]
    return decoder.execute(step)[0].flatten().clone()
def generate(ids):
    first = len(ids)
    for at in range(1, first):
        logits_after(ids[:at], at - 1)
    while len(ids) < {length} and (len(ids) == first or ids[-1] not in {ends}):
        logits = logits_after(ids, len(ids) - 1)
        for rule in rules(first):
            logits = rule(torch.tensor([ids]), logits[None])[0]
        ids.append(int(logits.argmax()))
    return ids"""
_LANGUAGE = """\
settings = transformers.GenerationConfig.from_pretrained(folder)
# The language is detected. To set it, put its token there, such as settings.lang_to_id["<|de|>"].
languages = list(settings.lang_to_id.values())
language = languages[logits_after([{start}], 0)[languages].argmax()]"""


def chat(tokenizer: Any) -> str:
    if getattr(tokenizer, "chat_template", None):
        return "\n".join([_RUNNER, _CHAT, _GENERATE.format(bos="")])
    bos = getattr(tokenizer, "bos_token_id", None)
    adds_bos = bos is not None and tokenizer("a").input_ids[:1] == [bos]
    generate = _GENERATE.format(bos=", num_bos=1" * adds_bos)
    return "\n".join([_RUNNER, 'prompt = "Once upon a time"', generate])


def picture_chat(processor: Any, shape: list[int]) -> str:
    """The file takes one image of one size, so the processor must not cut it into tiles."""
    inner = getattr(processor, "image_processor", None)
    splits = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
    settings = "".join(f", {name}=False" for name in splits if getattr(inner, name, None))
    return _PICTURE_CHAT.format(weights=WEIGHTS, settings=settings, shape=shape)


def start_token(model: Any) -> int:
    given = (decoding.setting(model, name) for name in ("decoder_start_token_id", "bos_token_id"))
    return next((token for token in given if token is not None), 0)


def seq2seq(subject: Subject, capacity: int) -> str:
    """Greedy search, with the rules of the model's generation config."""
    model, settings = subject.model, subject.model.generation_config
    lines, prompt = [_LOAD], [str(start_token(model))]
    if model.main_input_name == "input_ids":
        lines.append('source = processor(text, truncation=True, return_tensors="pt").input_ids')
    else:
        lines.append(_sound(subject, "source = ", f"[{model.main_input_name!r}]"))
    lines += [
        'cross = program.load_method("encoder").execute([source])',
        'decoder = program.load_method("text_decoder")',
        f"def rules(first):\n    return [{', '.join(_rules(model, capacity))}]",
        _DECODE.format(length=capacity, ends=decoding.end_tokens(model)),
    ]
    if getattr(settings, "is_multilingual", False) and getattr(settings, "lang_to_id", None):
        lines.append(_LANGUAGE.format(start=prompt[0]))
        prompt += ["language", 'settings.task_to_id["transcribe"]']
    if (plain := getattr(settings, "no_timestamps_token_id", None)) is not None:
        prompt.append(str(plain))
    lines.append(f"ids = generate([{', '.join(prompt)}])")
    lines += ["answer = processor.decode(ids, skip_special_tokens=True)", "print(answer)"]
    return "\n".join(lines)


def _rules(model: Any, capacity: int) -> list[str]:
    settings, ends = model.generation_config, decoding.end_tokens(model)
    arguments = {
        "repetition_penalty": "RepetitionPenaltyLogitsProcessor({})",
        "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor({})",
        "bad_words_ids": f"NoBadWordsLogitsProcessor({{}}, {ends})",
        "min_length": f"MinLengthLogitsProcessor({{}}, {ends})",
        "forced_bos_token_id": "ForcedBOSTokenLogitsProcessor({})",
        "forced_eos_token_id": f"ForcedEOSTokenLogitsProcessor({capacity}, {{}})",
        "suppress_tokens": "SuppressTokensLogitsProcessor({})",
        "begin_suppress_tokens": "SuppressTokensAtBeginLogitsProcessor({}, first)",
    }
    given = {name: getattr(settings, name, None) for name in arguments}
    return [
        f"transformers.{rule.format(given[name])}"
        for name, rule in arguments.items()
        if given[name] or (name.startswith("forced") and given[name] == 0)
    ]


def _sound(subject: Subject, before: str, after: str = "") -> str:
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    rate = getattr(extractor, "sampling_rate", 16000)
    call = f'processor(audio, sampling_rate={rate}, return_tensors="pt")'
    return f"# `audio` is an array of one channel at {rate} Hz.\n{before}{call}{after}"


def _pixels(subject: Subject) -> str:
    _, height, width = images.shape_of(subject)
    processor, settings = images.processor_of(subject), ""
    keeps_ratio = "height" not in dict(getattr(processor, "size", None) or {"height": 0})
    is_cropped = getattr(processor, "do_center_crop", False)
    varies = (keeps_ratio and not is_cropped) or getattr(processor, "keep_aspect_ratio", False)
    if subject.sizes.image_size or varies:
        settings = ", do_resize=False" + ", do_center_crop=False" * bool(is_cropped)
        image = f"image.resize(({width}, {height}), 2)"
        return f'inputs = processor(images={image}{settings}, return_tensors="pt")'
    return 'inputs = processor(images=image, return_tensors="pt")'


def encoder(subject: Subject, method: str, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    lines = [_LOAD]
    if inputs[0] == "input_ids":
        types = ", return_token_type_ids=True" * ("token_type_ids" in inputs)
        pads = ", padding=True" * bool(getattr(subject.tokenizer, "pad_token", None))
        settings = f"{pads}, truncation=True, return_attention_mask=True{types}"
        lines.append(f'inputs = processor(text{settings}, return_tensors="pt")')
    else:
        lines.append(
            _pixels(subject) if inputs[0] == "pixel_values" else _sound(subject, "inputs = ")
        )
    given = f"[inputs[name].contiguous() for name in {list(inputs)}]"
    lines.append(f"{', '.join(outputs)}, = program.load_method({method!r}).execute({given})")
    if subject.task == "speech-ctc":
        lines += ["answer = processor.batch_decode(logits.argmax(-1))[0]", "print(answer)"]
    return "\n".join(lines)


def two_towers(subject: Subject) -> str:
    """A tower that reads its last token was trained on texts that fill all of its positions."""
    reads_last = hasattr(subject.model.text_model, "head")
    padding = '"max_length"' if reads_last else "True"
    return f"""{_LOAD}
words = processor(text=text, padding={padding}, truncation=True, return_tensors="pt")
mask = words.get("attention_mask", torch.ones_like(words["input_ids"]))
encoder = program.load_method("text_encoder")
texts = zip(words["input_ids"][:, None], mask[:, None])
text_embeds = torch.cat([encoder.execute(list(one))[0].clone() for one in texts])
{_pixels(subject)}
image_embeds, = program.load_method("vision_encoder").execute([inputs["pixel_values"].contiguous()])
similarity = text_embeds @ image_embeds.T"""
