"""SmolLM2-135M-Instruct in 4 bits answers through the LLM runner. Arguments: a question."""

import sys

import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

from xnnconfigs import hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = " ".join(sys.argv[1:]) or "Why is the sky blue?"

hub.export(NAME, "smollm2.pte", quantize="int4", progress=print)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
runner = TextLLMRunner("smollm2.pte", transformers.utils.cached_file(NAME, "tokenizer.json"))
runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=64, temperature=0.0))
