"""Chooses the calls on which `xnnconfigs bench` times a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.runtime import manifest as manifests
from xnnconfigs.runtime import pte
from xnnconfigs.runtime.calls import Call, Files
from xnnconfigs.runtime.manifest import Manifest
from xnnconfigs.runtime.signature import Argument, Signature
from xnnconfigs.runtime.timed_file import DecoderMethods
from xnnconfigs.tools import files as user_files

PROMPT_TOKENS, ANSWER_TOKENS = 256, 64
_WHOLE_TASKS = ("transcribe", "generate", "sentence_embedding", "forward")
_SPOKEN_TOKENS = 32  # More may take longer to speak than the file allows.
_PLAIN_VALUES = {"int": 1, "double": 1.0, "float": 1.0, "bool": True, "str": "", "string": ""}
_QUESTION = "\n\nWhat else could be said about this?"


@dataclass(frozen=True)
class Workload:
    files: Files
    inputs: str
    """Says what the calls are made of."""
    calls: list[Call] = field(default_factory=list)
    """Together they count as one call."""
    decoder: DecoderMethods | None = None
    prompts: list[list[int]] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)

    @property
    def methods(self) -> list[str]:
        of_decoder = [self.decoder.step, self.decoder.embedding] if self.decoder else []
        return list(
            dict.fromkeys(filter(None, [*(call.method for call in self.calls), *of_decoder]))
        )


@dataclass(frozen=True)
class BenchOptions:
    """What the user has chosen."""

    weights: Path | None = None
    method: str | None = None
    inputs: Path | None = None
    prompts: int = 1
    reads_text: bool = True


def workload_of(path: Path, choice: BenchOptions) -> Workload:
    manifest = manifests.of_file(path)
    described = (
        pte.Description(manifest, manifest.methods, {})
        if manifest
        else user_files.read_pte(path, pte.description)
    )
    files = Files(path, manifest.weights_of(path, choice.weights) if manifest else choice.weights)
    methods = described.methods
    if choice.method and choice.method not in methods:
        raise InputError(
            f"{unknown('method', choice.method, methods)} {path} has {', '.join(methods)}."
        )
    decoder = _decoder_of(described)
    if decoder and not choice.inputs and choice.method in (None, decoder.step):
        names = ["vision_encoder"] if decoder.embedding and not choice.method else []
        calls = [
            Call(_largest_inputs(methods[name], manifest, 1), name)
            for name in names
            if name in methods
        ]
        text = _text_prompts(files, manifest, decoder, choice) if choice.reads_text else None
        ends = (
            manifest.preprocessing["generation"]["end_tokens"]
            if manifest
            else described.constants.get("get_eos_ids", [])
        )
        if text:
            return Workload(files, "real text", calls, decoder, text, ends)
        return Workload(
            files, "made-up tokens", calls, decoder, _made_up_prompts(decoder, choice.prompts)
        )
    names = [choice.method] if choice.method else [n for n in _WHOLE_TASKS if n in methods][:1]
    if not (names := names or sorted(methods, key=lambda name: "encoder" not in name)):
        raise InputError(f"{path} has no method to time")
    if choice.inputs:
        return Workload(
            files, str(choice.inputs), [_given_call(choice.inputs, names, methods, manifest)]
        )
    calls = [Call(_largest_inputs(methods[name], manifest), name) for name in names]
    return Workload(files, "made-up inputs of the largest size", calls)


def _decoder_of(described: pte.Description) -> DecoderMethods | None:
    """Knows a language model by the inputs and constants that ExecuTorch's runners expect."""
    methods, constants = described.methods, described.constants
    embedding = "token_embedding" if {"token_embedding", "text_decoder"} <= methods.keys() else None
    step = "text_decoder" if embedding else "forward"
    inputs = methods[step].inputs if step in methods else []
    if len(inputs) != 2 or inputs[1].dtype != "int64" or len(inputs[1].shape or ()) != 1:
        return None
    if described.manifest:
        settings = described.manifest.preprocessing
        if "generation" not in settings:
            return None
        chunk, capacity = settings["generation"]["chunk"], settings["text"]["max_tokens"]
    elif "get_max_seq_len" in constants:
        chunk = min(constants["get_max_seq_len"][0], inputs[0].most(1) or 1)
        capacity = constants.get("get_max_context_len", constants["get_max_seq_len"])[0]
    else:
        return None
    return DecoderMethods(step, chunk, capacity, inputs[1].most(0) != 1, embedding)


def _prompt_length(decoder: DecoderMethods) -> int:
    return min(PROMPT_TOKENS, decoder.capacity // 2)


def _made_up_prompts(decoder: DecoderMethods, count: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, 32, (count, _prompt_length(decoder)), generator=generator).tolist()


def _text_prompts(
    files: Files, manifest: Manifest | None, decoder: DecoderMethods, choice: BenchOptions
) -> list[list[int]] | None:
    """Returns a prompt for each round, or None if the file's tokenizer is not at hand."""
    if not find_spec("transformers"):
        return None
    import transformers

    from xnnconfigs.hub.data import stand_ins
    from xnnconfigs.hub.running.chat import TextGenerator
    from xnnconfigs.hub.running.model import OpenFile

    beside, length = files.program.with_name("tokenizer.json"), _prompt_length(decoder)
    if manifest and manifest.processor_files:
        model = TextGenerator(OpenFile.at(files.program, files.weights))
        try:
            tokenizer, encode = model.tokenizer, model.prompt_ids
        except InputError:
            return None
    elif not manifest and beside.is_file():
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(beside))
        encode = tokenizer.encode
    else:
        return None
    passages, prompts = stand_ins.texts(), []
    room = max(length - len(encode(_QUESTION)), 1)
    for number in range(choice.prompts):
        first = number * len(passages) // choice.prompts
        ids = tokenizer.encode("\n".join(passages[first:] + passages[:first]), verbose=False)[:room]
        prompts.append(
            encode(tokenizer.decode(ids, skip_special_tokens=True) + _QUESTION)[-length:]
        )
    return prompts


def _given_call(
    path: Path, names: list[str], methods: Mapping[str, Signature], manifest: Manifest | None
) -> Call:
    if len(names) > 1:
        raise InputError(
            f"--inputs is for one method, so name one of {', '.join(names)} with --method"
        )
    arguments = methods[names[0]].inputs
    if names == ["transcribe"] and manifest and path.suffix not in (".pt", ".pth"):
        from xnnconfigs.hub.data import media

        sound = media.sound_from(path).at(manifest.preprocessing["audio"]["sampling_rate"])
        return Call([torch.tensor(sound)[None]], names[0])
    given = user_files.load_inputs(path)
    if isinstance(given, dict) and given.keys() == {each.name for each in arguments}:
        given = [given[each.name] for each in arguments]
    values = tree_leaves(given)
    if len(values) != len(arguments):
        raise InputError(
            f"{path} holds {len(values)} inputs, and the method is {names[0]}{methods[names[0]]}"
        )
    for argument, value in zip(arguments, values, strict=True):
        argument.check(value)
    return Call(values, names[0])


def _largest_inputs(
    signature: Signature, manifest: Manifest | None, batch: int | None = None
) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    values = []
    for argument in signature.inputs:
        if argument.shape is None:
            values.append(_PLAIN_VALUES.get(argument.dtype))
            continue
        shape, dtype = _largest_shape(argument, manifest), getattr(torch, argument.dtype)
        shape[:1] = [batch] if batch else shape[:1]
        if dtype.is_floating_point:
            values.append(torch.rand(shape, generator=generator).to(dtype))
        elif manifest and argument.name == "input_ids":
            values.append(torch.randint(3, 30, shape, generator=generator))
        else:  # 0 is a valid index, and a mask of ones hides nothing.
            values.append(
                torch.full(shape, dtype == torch.bool or "mask" in argument.name, dtype=dtype)
            )
    return values


def _largest_shape(argument: Argument, manifest: Manifest | None) -> list[int]:
    """A bound that no real input reaches gives way to the largest real size."""
    shape = [argument.most(axis) or 0 for axis in range(len(argument.shape or ()))]
    settings = manifest.preprocessing if manifest else {}
    if argument.name == "waveform" and "audio" in settings:
        shape[1] = settings["audio"]["max_length"]
    elif (
        argument.name == "pixel_values"
        and manifest
        and manifest.processor_files
        and "image" in settings
    ):
        shape[2] = settings["image"]["height"]
    elif argument.name == "input_ids" and "speech" in settings:
        shape[1] = min(shape[1], _SPOKEN_TOKENS)
    return shape
