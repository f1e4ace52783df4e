"""SmolLM2-135M-Instruct answers through ExecuTorch's LLM runner. Arguments: the prompt."""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from huggingface_hub import hf_hub_download
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import xnnconfigs

NAME, CONTEXT, CHUNK, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 512, 64


def main() -> None:
    warnings.simplefilter("ignore")
    question = " ".join(sys.argv[1:]) or "Explain in detail why the sky is blue."
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    eager = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, ids.shape[1] :]

    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": CONTEXT},
    )
    length = torch.export.Dim("length", max=CHUNK)
    program = TorchExportableModuleForDecoderOnlyLM(model, 1, CONTEXT).export(
        input_ids=ids[:, :3].clone(),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )
    for_the_runner = {
        "get_max_seq_len": CHUNK,
        "get_max_context_len": CONTEXT,
        "get_eos_ids": [tokenizer.eos_token_id],
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    manager = xnnconfigs.lower(
        program, partitioner, constant_methods=for_the_runner, progress=print
    )
    print(partitioner.report)

    pieces: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        manager.save(path := str(Path(folder, "smollm2.pte")))
        runner = TextLLMRunner(path, hf_hub_download(NAME, "tokenizer.json"))
        greedy = GenerationConfig(echo=False, max_new_tokens=NEW_TOKENS, temperature=0.0)
        runner.generate(prompt, greedy, pieces.append)
    if "".join(pieces) != tokenizer.decode(eager) or len(pieces) != len(eager):
        raise SystemExit(f"\nEager answers otherwise: {tokenizer.decode(eager)}")
    print(f"\nAll {len(eager)} tokens equal eager's.")


if __name__ == "__main__":
    main()
