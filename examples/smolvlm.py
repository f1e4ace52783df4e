"""SmolVLM-256M captions a picture through ExecuTorch's multimodal runner. Argument: its file."""

import sys

import transformers
from executorch.extension.llm import runner
from PIL import Image

from xnnconfigs import hub

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
BEFORE = "<|im_start|>User:<fake_token_around_image><global-img>"
AFTER = "<fake_token_around_image>Describe this picture.<end_of_utterance>\nAssistant:"

if len(sys.argv) != 2:
    sys.exit(__doc__)
picture = Image.open(sys.argv[1]).convert("RGB")
hub.export(NAME, "smolvlm.pte", progress=print)
processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
pixels = processor.image_processor(picture, return_tensors="pt").pixel_values[0]
model = runner.MultimodalRunner(
    "smolvlm.pte", transformers.utils.cached_file(NAME, "tokenizer.json")
)
parts = [
    runner.make_text_input(BEFORE),
    runner.make_image_input(pixels),
    runner.make_text_input(AFTER),
]
model.generate(parts, runner.GenerationConfig(echo=False, max_new_tokens=40, temperature=0.0))
