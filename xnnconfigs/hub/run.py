"""The steps of one export."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.core.config import names
from xnnconfigs.core.errors import InputError, LoweringError, warn
from xnnconfigs.core.files import check_writable, write_atomically
from xnnconfigs.hub.plan import Plan, Sizes, Subject
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.pipeline import lower
from xnnconfigs.registry.newcomers import plain_name

try:
    from transformers import PreTrainedModel
except ImportError as error:
    raise ImportError('export needs transformers: pip install "xnnconfigs[hub]"') from error

from xnnconfigs.hub import checking, loading, tasks, writing

Progress = Callable[[str], object]


@dataclass(frozen=True)
class Order:
    """The arguments of `export`."""

    model: str | os.PathLike[str] | torch.nn.Module
    output: str | os.PathLike[str] | None
    task: str | None
    sizes: Sizes
    trust_remote_code: bool
    options: dict[str, Any]


@dataclass(frozen=True)
class Exported:
    manager: ExecutorchProgramManager
    lines: list[str]  # On the file, and on how to run it.


def exported(order: Order, progress: Progress) -> Exported:
    output = None if order.output is None else Path(order.output)
    if output:
        check_writable(output)
    ExtendedXnnpackPartitioner(**order.options)  # A slip is answered before the long work.
    subject = _subject(order, progress)
    progress(f"exporting for {subject.task}")
    plan = _planned(subject)
    partitioner = ExtendedXnnpackPartitioner(**_under_the_wrapper(order.options, subject.model))
    planning = MemoryPlanningPass(alloc_graph_input=plan.copies_inputs)
    manager = lower(
        plan.programs,
        partitioner,
        constant_methods=plan.constants or None,
        progress=progress,
        backend_config=ExecutorchBackendConfig(memory_planning_pass=planning),
    )
    progress("checking against eager")
    fired = {plain_name(name) for name, count in partitioner.report.fired.items() if count}
    rounds = fired & {"quantize", "quantized_linear", "half_cache"}
    is_exact = not rounds and subject.model.dtype == torch.float32
    agreement = checking.checked(manager.buffer, plan.expectations, is_exact)
    lines = [*writing.described(partitioner.report), f"checked {agreement}"]
    if output:
        lines += _written(manager, output, subject.processor, plan)
    return Exported(manager, lines)


def _subject(order: Order, progress: Progress) -> Subject:
    task, trusts = order.task and tasks.named(order.task), order.trust_remote_code
    if isinstance(order.model, PreTrainedModel):
        model, name = order.model, order.model.name_or_path
        task = task or tasks.of([kind.__name__ for kind in type(model).__mro__])
    elif isinstance(order.model, str | os.PathLike):
        name = os.fspath(order.model)
        progress("loading the model")
        config = loading.config_of(name, trusts)
        task = task or loading.task_of(config)
        model = loading.model_of(name, task, trusts)
    else:
        kind = type(order.model).__name__
        raise TypeError(f"Expected a name, a folder or a transformers model, not a {kind}.")
    processor = loading.processor_of(name, trusts) if name else None
    return Subject(model, processor, order.sizes, task.name)


def _planned(subject: Subject) -> Plan:
    try:
        with _evaluating(subject.model), torch.no_grad():
            return tasks.named(subject.task).planned(subject)
    except InputError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise LoweringError(f"cannot export a {type(subject.model).__name__}: {reason}") from error


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _under_the_wrapper(options: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """Users name layers by their paths in the model, which each method holds as `model`."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    moved = {
        option: [f"model.{name}" if name in paths else name for name in names(options[option])]
        for option in ("keep_float", "strict")
        if not isinstance(options.get(option), bool | None)
    }
    return options | moved


def _written(
    manager: ExecutorchProgramManager, output: Path, processor: Any, plan: Plan
) -> list[str]:
    write_atomically(output, manager.write_to_file)
    if processor is None:
        warn("The model comes with no tokenizer or processor that loads, so none was written.")
        return [f"wrote {output}", *writing.how_to_run(plan.usage, output, output.parent)]
    folder = writing.write_processor(processor, output)
    wrote = f"wrote {output}, and its tokenizer or processor to {folder}{os.sep}"
    return [wrote, *writing.how_to_run(plan.usage, output, folder)]
