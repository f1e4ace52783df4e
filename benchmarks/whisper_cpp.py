"""whisper.cpp as a peer, through pywhispercpp. Its file is written from transformers' weights."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Figures

_MAGIC, _FLOAT16 = 0x67676D6C, 1
_NAMES = {
    "model.": "",
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def build(path: Path, name: str) -> Figures:
    """Writes the model in float16, which is the form in which whisper.cpp distributes it."""
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).float()
    processor, config = transformers.AutoProcessor.from_pretrained(name), model.config
    filters = np.ascontiguousarray(processor.feature_extractor.mel_filters.T, np.float32)
    encoder = (
        config.max_source_positions,
        config.d_model,
        config.encoder_attention_heads,
        config.encoder_layers,
    )
    decoder = (
        config.max_target_positions,
        config.d_model,
        config.decoder_attention_heads,
        config.decoder_layers,
    )
    words = processor.tokenizer.convert_ids_to_tokens(range(processor.tokenizer.eos_token_id))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    with path.open("wb") as file:

        def write(*numbers: int, data: bytes = b"") -> None:
            file.write(struct.pack(f"<{len(numbers)}i", *numbers) + data)

        write(_MAGIC, config.vocab_size, *encoder, *decoder, config.num_mel_bins, _FLOAT16)
        write(*filters.shape, data=filters.tobytes())
        write(len(words))
        for word in words:
            write(len(word), data=bytes(map(byte_of.__getitem__, word)))
        for key, weight in model.named_parameters():
            for ours, theirs in _NAMES.items():
                key = key.replace(ours, theirs)
            is_half = weight.dim() > 1 and "positional" not in key
            array = weight.detach().numpy().astype(np.float16 if is_half else np.float32)
            array = array[:, None] if "conv" in key and array.ndim == 1 else array
            write(
                array.ndim,
                len(key),
                is_half,
                *array.shape[::-1],
                data=key.encode() + array.tobytes(),
            )
    return {"file MB": path.stat().st_size / 1e6}


def load(threads: int, path: Path) -> Callable[[np.ndarray], str]:
    """It is told the language, so that it runs its encoder only once."""
    from pywhispercpp.model import Model

    settings: dict[str, Any] = {"language": "en", "no_timestamps": True, "print_progress": False}
    model = Model(str(path), n_threads=threads, redirect_whispercpp_logs_to=None, **settings)
    return lambda samples: " ".join(segment.text for segment in model.transcribe(samples))
