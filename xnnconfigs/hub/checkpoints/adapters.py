"""Merges a peft adapter into its base, and checks that against peft's own, unmerged model."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from xnnconfigs.checking import difference
from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint
from xnnconfigs.hub.data import images
from xnnconfigs.hub.data.sounds import Listener
from xnnconfigs.hub.task import Model, Sizes, Subject, tokens

_PREFIX = "base_model.model."
_PROBED_TOKENS = 8


@dataclass(frozen=True)
class Merged:
    model: Model
    missing_weights: Collection[str]


@torch.no_grad()
def merged(adapter: Checkpoint, base: Model, missing: Collection[str]) -> Merged:
    import peft

    try:
        stored = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)
        added = _with_added_tokens(base, stored)
        inputs = _probe(Subject(base, adapter.processor().loaded, Sizes()))
        adapted = peft.PeftModel.from_pretrained(base, adapter.name, revision=adapter.revision)
    except Exception as error:
        raise adapter.refusal(error) from error
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if lacking := needed.keys() - stored.keys():
        raise InputError(f"{adapter.name} lacks weights of its adapter, such as {min(lacking)}")
    wanted = adapted.eval().get_base_model()(**inputs)[0]
    _untie_adapted(adapted)
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (NotImplementedError, ValueError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{adapter.name} cannot be merged into its base: {reason}") from error
    tolerance = difference.whole_model_tolerance(model.dtype)
    if problem := difference.difference([model(**inputs)[0]], [wanted], tolerance).problem:
        raise InputError(
            f"{adapter.name} cannot be merged into its base: beside peft's, the result {problem}"
        )
    given = {_plain_name(key) for key in stored}
    return Merged(model, {*missing, *added} - given)


def _plain_name(key: str) -> str:
    return key.removeprefix(_PREFIX).replace(".base_layer", "")


def _with_added_tokens(model: Model, stored: Mapping[str, torch.Tensor]) -> set[str]:
    """Resizes the embeddings to the adapter's. Returns the weights that may hold random rows."""
    if model.main_input_name != "input_ids":
        return set()
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [f"{name}.weight" for name, module in model.named_modules() if module in tables]
    given = {_plain_name(key): len(x) for key, x in stored.items() if _plain_name(key) in names}
    rows, before = max(given.values(), default=0), tables[0].num_embeddings
    if rows in (0, before):
        return set()
    model.resize_token_embeddings(rows, mean_resizing=False)
    is_tied = tables[1] is not None and tables[1].weight is tables[0].weight
    is_copied = not any("base_layer" in key for key in stored if _plain_name(key) in names)
    return set(names) if rows > before and (is_copied or not is_tied) else set()


def _untie_adapted(adapted: Model) -> None:
    """peft adds to a weight in place, which would change each layer that shares it."""
    holders = Counter(id(x) for m in adapted.modules() for x in m.parameters(recurse=False))
    for module in adapted.modules():
        wrapped = module.get_base_layer() if hasattr(module, "get_base_layer") else None
        weight = getattr(wrapped, "weight", None)
        if wrapped is not None and weight is not None and holders[id(weight)] > 1:
            wrapped.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)


def _probe(subject: Subject) -> dict[str, torch.Tensor]:
    model, name = subject.model, subject.model.main_input_name
    if name == "input_ids":
        inputs = {name: tokens(model, 1, _PROBED_TOKENS)}
        inputs[name][0, 0] = model.get_input_embeddings().num_embeddings - 1  # It may be new.
        if model.config.is_encoder_decoder and isinstance(model.config.eos_token_id, int):
            inputs[name][0, -1] = model.config.eos_token_id  # A classifier reads that token.
    elif name == "pixel_values":
        inputs = {name: images.example(subject, 1)}
    else:
        inputs = {name: Listener(subject).example(1)}
    if hasattr(model, "get_text_features"):  # Two towers.
        inputs["pixel_values"] = images.example(subject, 1)
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = tokens(model, 1, _PROBED_TOKENS)
    return inputs
