"""Causal language models, in the form that ExecuTorch's LLM runner takes."""

from typing import Any

import torch

from xnnconfigs.hub import decoding
from xnnconfigs.hub.plan import Plan, Subject, tokens, traced

_USAGE = """\
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner = TextLLMRunner(path, f"{folder}/tokenizer.json")
runner.generate("Once upon a time", GenerationConfig(max_new_tokens=64, temperature=0.0))"""


def _run(model: Any, cache: Any, ids: torch.Tensor) -> torch.Tensor:
    return decoding.logits_of(model, cache, input_ids=ids)


def planned(subject: Subject) -> Plan:
    model, window = subject.model, decoding.Window.of(subject)
    ids, filled = tokens(model, 1, min(window.capacity, 12)), decoding.growing_cache()
    _run(model, filled, ids)
    step = decoding.Step(model, _run, filled, window.capacity)
    example = ids[:, : window.example], torch.arange(window.example)
    program = traced(step, example, [{1: window.chunk}, {0: window.chunk}])
    expectations = window.expectations("forward", ids, model(ids, use_cache=False).logits)
    return Plan({"forward": program}, list(expectations), _USAGE, window.constants(model))
