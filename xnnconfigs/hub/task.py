"""What a task makes of a model: its methods, and the calls that check and calibrate them."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.export import Dim, ExportedProgram

from xnnconfigs.analysis.inputs import user_inputs
from xnnconfigs.checking.accuracy.summary import Accuracy
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core import marks
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.routine import Linking
from xnnconfigs.core.split import Split
from xnnconfigs.hub.processors import tokenizer_of
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.signature import Names

if TYPE_CHECKING:  # These need the `hub` extra.
    from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint
    from xnnconfigs.hub.data.calibration_data import CalibrationData

Model = Any
"""A transformers model. Each class has attributes of its own, so no type describes them."""
Tensors = tuple[torch.Tensor, ...]
_WRAPPED = "model"
_LEAST_DYNAMIC = 3  # torch traces sizes from 2 on, so it would fix an axis that ends there.


@dataclass(frozen=True)
class Sizes:
    """The user's limits. None leaves one to the task."""

    capacity: int | None = None
    chunk: int | None = None
    batch: int | None = None
    seconds: int | None = None
    image_size: tuple[int, int] | None = None
    logits: int | None = None

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            given, least = getattr(self, name), 8 if name == "capacity" else 1
            numbers = given if name == "image_size" and isinstance(given, tuple) else [given]
            if given is not None and not all(isinstance(n, int) and n >= least for n in numbers):
                raise InputError(f"{name} must be an integer of at least {least}, not {given}")

    @property
    def given(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) is not None]

    def positions(self, most: int | None, usual: int) -> int:
        """The capacity, for a model that knows `most` positions."""
        if self.capacity and most and self.capacity > most:
            raise InputError(f"the model knows {most} positions, so its capacity cannot be more")
        return self.capacity or min(most or usual, usual)


@dataclass(frozen=True)
class Shortcuts:
    """The work that the user lets a file skip. None leaves the choice to the task."""

    draft: "str | Subject | None" = None  # "lookup", "none", or a smaller model.
    prefix_cache: bool = True
    short_audio: bool = False
    speech: "CalibrationData | None" = None  # What `short_audio` learns from.
    max_loss: float | None = None

    @property
    def given(self) -> list[str]:
        """Those that ask for something which only some tasks have."""
        asked = {"draft": self.draft not in (None, "none"), "short_audio": self.short_audio}
        return [name for name, is_asked in asked.items() if is_asked]


@dataclass(frozen=True)
class Subject:
    """A transformers model, with its tokenizer or processor if it has one."""

    model: Model
    processor: Any
    sizes: Sizes
    checkpoint: "Checkpoint | None" = None
    missing_weights: Collection[str] = ()  # Those that the checkpoint lacks, so they are random.
    processor_class: str = "AutoProcessor"  # The one that loads it.
    shortcuts: Shortcuts = field(default_factory=Shortcuts)

    @property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.processor)


@dataclass(frozen=True)
class Question:
    text: str
    prompt: str  # The text in its chat template, or after the BOS token.
    most_tokens: int
    end_marks: tuple[str, ...]


Run = Callable[[Call], list[Any]]
"""Makes a call on the loaded file."""


@dataclass
class Blueprint:
    """The methods of a file, and the calls that check it."""

    programs: dict[str, ExportedProgram]
    trials: list[Trial]
    """They run first, on the file as it is when loaded."""
    usage: str = ""
    """Python that runs the file, given `path` and the tokenizer's `folder`.

    By default it calls `hub.load`, with the `example` of the task's class.
    """
    honours: Collection[str] = ()
    """The fields of `Sizes` that it has applied. If the user gave another, that is an error."""
    constants: dict[str, Any] = field(default_factory=dict)
    real_inputs: Callable[["CalibrationData"], Split[Trial]] | None = None
    """Turns the user's data into the calls that calibrate and measure a quantized file.

    Without it, the file is measured on the trials.
    """
    keeps_float: Collection[str] = ()
    """Small modules that rounding harms. They stay float unless `quantize` names layers."""
    copies_inputs: bool = True
    most_tokens: int | None = None  # The tokenizer that is written truncates to this.
    reads_text: bool = True  # Whether a phone needs the tokenizer to encode.
    answer: Callable[[Run], str] | None = None
    """One short answer of the file, to show."""
    question: Question | None = None
    """For ExecuTorch's LLM runner, which gives that answer if it can load the tokenizer."""
    companions: dict[str, Callable[[], "Blueprint"]] = field(default_factory=dict)
    """Further files, by the suffix of their names."""
    has_alternatives: bool = False
    """A caller uses one of the methods that write a buffer, so they may share its memory."""
    notes: list[str] = field(default_factory=list)
    """For the report: what the file does without, and why."""
    names: dict[str, Names] = field(default_factory=dict)
    """Of each method's inputs and outputs, for the manifest."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """What an app must know to prepare inputs and read results. The manifest holds it as JSON."""
    fallback: Callable[[], "Blueprint"] | None = None
    """A simpler form of the file, for when this one cannot be lowered."""
    accuracy: Accuracy | None = None
    """What the methods lose even in float, as they do with `--short-audio`."""
    linking: Linking = field(default_factory=Linking)
    """For the built-in tasks, whose methods may have branches and loops."""


@dataclass(frozen=True)
class Accepted:
    """What a built-in task takes for a model. It is known before the model is traced."""

    options: Collection[str]
    data: Sequence[str]  # The kinds of calibration data.


def text_limits(capacity: int, truncate_at: int | None = None) -> dict[str, Any]:
    """For the manifest. `truncate_at` is where the checkpoint's own library cuts a text."""
    return {"max_tokens": capacity, "truncate_at": truncate_at}


class Task(Protocol):
    """What `export` makes of one kind of model. The hook `xnnconfigs_tasks` adds one.

    A task may also have the attribute `loaded_as`, a subclass of `LoadedModel` for `hub.load`.
    """

    @property
    def name(self) -> str:
        """What `--task` takes."""

    def fits(self, classes: Collection[str]) -> bool:
        """Whether it is for a model with these names of classes, bases or Auto classes."""

    def loader(self, config: Any) -> str:
        """The name of the transformers class that loads a checkpoint with this config."""

    def planned(self, subject: Subject) -> Blueprint:
        """Traces the model. It raises `InputError` for one that it does not take."""


def trial(
    method: str, inputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor] = ()
) -> Trial:
    """Returns one call of a method, with the model's results. A calibrating call needs none."""
    label = f"{method} of shape {list(inputs[0].shape)}"
    return Trial(label, Call(list(inputs), method), list(wanted))


class ModelCall(torch.nn.Module):
    """One call of a model as `forward`."""

    def __init__(
        self, model: torch.nn.Module, call: Callable[..., Any], head: torch.nn.Module | None = None
    ) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def trace(
    module: torch.nn.Module, inputs: Tensors, most: list[dict[int, int]], least: int = 1
) -> ExportedProgram:
    """`most` gives each input's dynamic axes their bounds. A bound of 1 fixes the axis.

    Modules get the paths that they have in the model, since users name them by those.
    """
    shapes = tuple(
        {
            axis: Dim.DYNAMIC(min=least if axis else 1, max=max(bound, _LEAST_DYNAMIC))
            for axis, bound in axes.items()
            if bound > 1
        }
        for axes in most
    )
    program = torch.export.export(
        module, tuple(x.clone() for x in inputs), dynamic_shapes=(shapes,) if shapes else None
    )
    for node in program.graph.nodes:
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                key: (_unwrapped(path), kind) for key, (path, kind) in stack.items()
            }
    return program


class _Region(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], parts: Mapping[str, torch.nn.Module]) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs: torch.Tensor) -> Any:
        results = self.function(*inputs)
        return () if results is None else results


def trace_region(
    function: Callable[..., Any],
    inputs: Tensors = (),
    most: list[dict[int, int]] | None = None,
    least: int = 1,
    **parts: torch.nn.Module,
) -> ExportedProgram:
    """Traces one region of a routine. Regions share the buffers of the `parts` of one name."""
    return trace(_Region(function, parts), inputs, most or [{} for _ in inputs], least)


def reading_pixels(program: ExportedProgram) -> ExportedProgram:
    """Marks the first input as a processor's pixels, so that rewrites may rely on its range."""
    marks.BOUNDED_INPUT.put(user_inputs(program)[0], True)
    return program


def _unwrapped(path: str) -> str:
    return "" if path == _WRAPPED else path.removeprefix(f"{_WRAPPED}.")


def weights_read(program: ExportedProgram) -> set[str]:
    """The names that the model has for the weights and buffers on which something depends."""
    needed = set()
    for node in reversed(program.graph.nodes):
        is_assertion = node.op == "call_function" and node.meta.get("val") is None
        if node in needed or (node.op != "placeholder" and node.is_impure() and not is_assertion):
            needed.update(node.all_input_nodes)
    read = {node.name for node in needed}
    specs = program.graph_signature.input_specs
    return {_unwrapped(spec.target) for spec in specs if spec.target and spec.arg.name in read}


def tokens(model: Model, batch: int, length: int, seed: int = 0) -> torch.Tensor:
    """Ordinary ids, the same each time."""
    most = 3 + min(model.get_input_embeddings().num_embeddings, 1000) // 2
    return torch.randint(3, most, (batch, length), generator=torch.Generator().manual_seed(seed))


def noise(model: Model, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype) * 2 - 1


def known_positions(model: Model) -> int | None:
    config = model.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings", "n_positions")
    most = next(filter(None, (getattr(config, name, None) for name in names)), None)
    for name, table in model.named_modules():
        is_table = isinstance(table, torch.nn.Embedding) and table.num_embeddings == most
        if most and is_table and "position" in name and table.padding_idx is not None:
            return most - table.padding_idx - 1  # RoBERTa counts from after its padding.
    return most


def sharing_weights(model: Model) -> Model:
    """A copy that shares the weights, so that what is done to it does not reach the model."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
