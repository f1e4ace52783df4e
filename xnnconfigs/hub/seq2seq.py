"""Encoder-decoders. The encoder returns cross-attention's keys and values."""

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub import decoding
from xnnconfigs.hub.plan import Expectation, Method, Plan, Subject, Tensors, noise, tokens, traced
from xnnconfigs.runtime.calls import Call

_CAPACITY, _CHUNK = 512, 64
_USAGE = """\
import torch, transformers
from executorch.runtime import Runtime
program = Runtime.get().load_program(path)
processor = transformers.AutoProcessor.from_pretrained(folder)
cross = program.load_method("encoder").execute([{source}])
ids, start = {prompt}, 0
while len(ids) < {capacity} and (not start or ids[-1] not in {ends}):
    step = [torch.tensor([ids[start:]]), torch.arange(start, len(ids)), *cross]
    start = len(ids)
    ids.append(int(program.load_method("text_decoder").execute(step)[0].argmax()))
print(processor.decode(ids, skip_special_tokens=True))"""
_SOURCES = {
    "input_ids": 'processor(text, return_tensors="pt").input_ids',
    "input_features": 'processor(audio, sampling_rate=16000, return_tensors="pt").input_features',
}


def planned(subject: Subject) -> Plan:
    model, window = subject.model, decoding.Window.of(subject, _CAPACITY, _CHUNK)
    is_text = model.main_input_name == "input_ids"
    source = tokens(model, 1, 7) if is_text else _features(model)
    ids = tokens(model, 1, min(window.capacity, 8))
    hidden = model.get_encoder()(source)[0]

    def filled(model: Any, source: torch.Tensor) -> Any:
        cache = EncoderDecoderCache(decoding.growing_cache(), decoding.growing_cache())
        states = BaseModelOutput(last_hidden_state=model.get_encoder()(source)[0])
        first = torch.zeros(1, 1, dtype=torch.long)
        decoding.logits_of(model, cache, decoder_input_ids=first, encoder_outputs=states)
        return cache

    def encode(model: Any, source: torch.Tensor) -> Tensors:
        """Tracing drops the rest of the decoder, since nothing returned depends on it."""
        return decoding.tensors_of(filled(model, source).cross_attention_cache)

    def decode(model: Any, own: Any, ids: torch.Tensor, *cross: torch.Tensor) -> torch.Tensor:
        unread = cross[0].new_zeros(1, cross[0].shape[2], hidden.shape[2])
        cache = EncoderDecoderCache(own, decoding.cache_of(cross))
        states = BaseModelOutput(last_hidden_state=unread)
        return decoding.logits_of(model, cache, decoder_input_ids=ids, encoder_outputs=states)

    cache = filled(model, source)
    cross = decoding.tensors_of(cache.cross_attention_cache)
    step = decoding.Step(model, decode, cache.self_attention_cache, window.capacity)
    longest = window.capacity if is_text else 1
    example = ids[:, : window.example], torch.arange(window.example), *cross
    bounds = [{1: window.chunk}, {0: window.chunk}, *({2: longest} for _ in cross)]
    programs = {
        "encoder": traced(Method(model, encode), (source,), [{1: longest}]),
        "text_decoder": traced(step, example, bounds),
    }
    logits = model(source, decoder_input_ids=ids, use_cache=False).logits
    expectations = [
        Expectation(Call([source], "encoder"), cross),
        *window.expectations("text_decoder", ids, logits, *cross),
    ]
    constants = window.constants(model)
    usage = _USAGE.format(
        source=_SOURCES[model.main_input_name],
        prompt=[constants.get("decoder_start_token_id", 0)],
        capacity=window.capacity,
        ends=constants.get("get_eos_ids", []),
    )
    return Plan(programs, expectations, usage, constants, copies_inputs=False)


def _features(model: Any) -> torch.Tensor:
    config = model.config
    if model.main_input_name != "input_features" or not hasattr(config, "num_mel_bins"):
        raise InputError("only encoder-decoders that take tokens or a mel spectrogram are exported")
    return noise(model, 1, config.num_mel_bins, 2 * config.max_source_positions)
