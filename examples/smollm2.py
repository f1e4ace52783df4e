"""A chat with SmolLM2-135M-Instruct in 4 bits, through the LLM runner. Arguments: your turns."""

import sys
from pathlib import Path

import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

from xnnconfigs import hub

NAME, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("smollm2")
TURNS = sys.argv[1:] or [
    "Hello! My dog is called Biscuit.",
    "What is the capital of France?",
    "What is my dog called?",
]

if not (FOLDER / "model.pte").exists():
    FOLDER.mkdir(exist_ok=True)
    hub.export(NAME, FOLDER / "model.pte", quantize="int4", progress=print)
tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
runner = TextLLMRunner(str(FOLDER / "model.pte"), str(FOLDER))
settings = GenerationConfig(echo=False, max_new_tokens=96, temperature=0.0)
chat, cached = [], ""
for turn in TURNS:
    chat.append({"role": "user", "content": turn})
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    pieces: list[str] = []
    runner.generate(text.removeprefix(cached), settings, pieces.append)
    # The cache now holds the text and the answer, but for its last token.
    cached = text + "".join(pieces[:-1])
    answer = "".join(pieces).removesuffix(tokenizer.eos_token)
    chat.append({"role": "assistant", "content": answer})
