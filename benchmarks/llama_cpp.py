"""llama.cpp as a peer: the gguf package writes the model, and llama-cpp-python runs it."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Run
from xnnconfigs.runtime.timing import start_loading

_DRAFTS = 3


def write_float16(path: Path, model: Any, tokenizer: Any) -> None:
    """Writes a transformers Llama whose tokenizer is like SmolLM's."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, theirs = parameter.detach(), names.get_name(name, try_suffixes=[".weight"])
        assert theirs, name
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(theirs, (weight if weight.dim() == 1 else weight.half()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_weights(model: Any, path: Path) -> None:
    """Gives the model the file's weights, dequantized."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[str(names.get_name(name, try_suffixes=[".weight"]))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            pairs = weight.unflatten(0, (-1, model.config.head_dim // 2, 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        parameter.data = weight


def load(threads: int, path: Path, capacity: int) -> Run:
    """With llama.cpp's own defaults. A step takes tokens and its first position."""
    import llama_cpp as api

    api._logger.set_verbose(False)
    api.llama_backend_init()
    start_loading()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = capacity, threads, threads
    context = api.llama_init_from_model(model, settings)
    memory = api.llama_get_memory(context)
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def decode(tokens: list[int]) -> None:
        array = (api.llama_token * len(tokens))(*tokens)
        if error := api.llama_decode(context, api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode failed with {error}")

    def run(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        position = int(inputs[1][0])
        api.llama_memory_seq_rm(memory, 0, position, -1)
        # It attends only to positions that it has seen, so the untimed first turn fills them.
        if missing := position - 1 - api.llama_memory_seq_pos_max(memory, 0):
            decode([100] * missing)
        decode(inputs[0][0].tolist())
        logits = np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (vocabulary,))
        return torch.from_numpy(logits.copy())

    return run


class Chatter:
    """llama-cpp-python's own loop. It keeps the tokens that two prompts share, as our file does."""

    def __init__(self, threads: int, path: Path, draft: str | Path | None) -> None:
        import llama_cpp as api
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        def opened(file: Path, **more: Any) -> Any:
            sizes: dict[str, Any] = {
                "n_ctx": 2048,
                "n_threads": threads,
                "n_threads_batch": threads,
            }
            return api.Llama(str(file), verbose=False, **sizes, **more)

        def by_model(ids: np.ndarray) -> np.ndarray:
            return np.array([*islice(small.generate(ids.tolist(), temp=0), _DRAFTS)], np.intc)

        small: Any = opened(draft) if isinstance(draft, Path) else None
        lookup = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=_DRAFTS)
        self._model = opened(path, draft_model=by_model if small else draft and lookup)

    def tokens(self, prompt: list[int], temperature: float) -> Iterator[int]:
        return self._model.generate(prompt, temp=temperature)
