"""Writes the values and instructions of one linked method."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir import schema

from xnnconfigs.pipeline.link.arena import ARENA, STATE_ARENA, Storage, bytes_of

_LISTS = schema.IntList | schema.TensorList | schema.OptionalTensorList


@dataclass(frozen=True)
class Operand:
    """One of the method's values."""

    index: int
    largest: Any  # A `schema.Tensor` with its greatest sizes, or the schema's form of a number.
    storages: tuple[Storage, ...] = ()  # Where it may lie. After a branch there are several.


@dataclass(frozen=True)
class InstructionOrigin:
    """The instruction of a region that one of the method's is a copy of."""

    region: str
    instruction: int


@dataclass
class Assembler:
    values: list[schema.EValue] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)
    operators: list[schema.Operator] = field(default_factory=list)
    delegates: list[schema.BackendDelegate] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    origins: dict[int, InstructionOrigin] = field(default_factory=dict)
    state_bytes: int = 0
    _first_delegates: dict[str, int] = field(default_factory=dict)

    def value(self, value: Any) -> Operand:
        self.values.append(schema.EValue(value))
        return Operand(len(self.values) - 1, value)

    def tensor(self, like: schema.Tensor, **changes: Any) -> Operand:
        """Adds a tensor with memory of its own, from this instruction on."""
        blank = {"data_buffer_idx": 0, "allocation_info": None, "extra_tensor_info": None}
        return self.stored(self.value(replace(like, **blank, **changes)))

    def stored(self, operand: Operand, since: int | None = None) -> Operand:
        first, tensor = len(self.code) if since is None else since, operand.largest
        self.storages.append(Storage(bytes_of(tensor), first, len(self.code), [(tensor, 0)]))
        return replace(operand, storages=(self.storages[-1],))

    def keep(self, operands: Sequence[Operand]) -> None:
        """Their memory is needed up to the next instruction."""
        for storage in (each for operand in operands for each in operand.storages):
            storage.last = len(self.code)

    def kernel(self, name: str, *operands: Operand) -> None:
        """The last operand is the one that the kernel returns."""
        self.keep(operands)
        operator = self._operator(schema.Operator(*name.split(".")))
        self.code.append(schema.KernelCall(operator, [each.index for each in operands]))

    def copy(self, source: Operand, target: Operand) -> None:
        self.kernel("aten::alias_copy.out", source, target, target)

    def move(self, source: Operand, target: Operand) -> None:
        """Makes the target name the source's tensor, and copies no element."""
        self.keep([source])
        self.code.append(schema.MoveCall(source.index, target.index))

    def jump_unless(self, condition: Operand | None, to: int = -1) -> schema.JumpFalseCall:
        """Without a condition it always jumps."""
        condition = condition or self.value(schema.Bool(False))
        self.keep([condition])
        self.code.append(schema.JumpFalseCall(condition.index, to))
        return self.code[-1]

    def land(self, jump: schema.JumpFalseCall) -> None:
        jump.destination_instruction = len(self.code)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Ends with a jump back. What the rounds read from before must outlive them all."""
        start, earlier = len(self.code), list(self.storages)
        before = [storage.last for storage in earlier]
        for storage in earlier:
            storage.last = -1
        yield
        self.jump_unless(None, start)
        for storage, last in zip(earlier, before, strict=True):
            storage.last = last if storage.last < 0 else len(self.code)

    def region(self, plan: schema.ExecutionPlan, inputs: Sequence[Operand]) -> list[Operand]:
        """Copies a region's instructions, which then read `inputs` in place of their own."""
        base, start = len(self.values), len(self.code)
        given = {own: each.index for own, each in zip(plan.inputs, inputs, strict=True)}

        def index(own: int) -> int:
            return given.get(own, base + own) if own >= 0 else own

        scratch = Storage(sum(plan.non_const_buffer_sizes[ARENA:STATE_ARENA]), start, start)
        for value in (copy.copy(each.val) for each in plan.values):
            if isinstance(value, _LISTS):
                value.items = [index(item) for item in value.items]
            elif place := getattr(value, "allocation_info", None):
                if place.memory_id == ARENA:
                    scratch.tensors.append((value, place.memory_offset))
                else:
                    self.state_bytes = max(self.state_bytes, place.memory_offset + bytes_of(value))
            self.value(value)
        # A region that is called twice has its delegates once, and so its packed weights.
        if plan.name not in self._first_delegates:
            self._first_delegates[plan.name] = len(self.delegates)
            self.delegates += copy.deepcopy(plan.delegates)  # The serializer changes each once.
        for number, instruction in enumerate(plan.chains[0].instructions):
            step = copy.copy(instruction.instr_args)
            if isinstance(step, schema.KernelCall):
                step.op_index = self._operator(plan.operators[step.op_index])
            elif isinstance(step, schema.DelegateCall):
                step.delegate_index += self._first_delegates[plan.name]
            _relocate(step, index, start)
            self.origins[len(self.code)] = InstructionOrigin(plan.name, number)
            self.code.append(step)
        outputs = self._outputs(plan, inputs, base, start)
        self.keep(inputs)
        scratch.last = len(self.code)
        self.storages.append(scratch)
        return outputs

    def _outputs(
        self, plan: schema.ExecutionPlan, inputs: Sequence[Operand], base: int, start: int
    ) -> list[Operand]:
        """Each gets memory that outlives the region, or is a buffer that the region has written."""
        calls = (each.instr_args for each in plan.chains[0].instructions)
        written = {at for call in calls for at in getattr(call, "args", ())[-1:]}
        given = dict(zip(plan.inputs, inputs, strict=True))
        found: dict[int, Operand] = {}
        for own in dict.fromkeys(plan.outputs):
            operand = given.get(own) or Operand(base + own, self.values[base + own].val)
            tensor = operand.largest
            if not isinstance(tensor, schema.Tensor):
                found[own] = operand
            elif own not in given and not _has_data(tensor):
                found[own] = self.stored(operand, start)
            elif own in written and own not in given and _is_state(tensor):
                found[own] = operand
            else:
                found[own] = self.tensor(tensor)
                self.copy(operand, found[own])
        self.keep(list(found.values()))
        return [found[own] for own in plan.outputs]

    def _operator(self, operator: schema.Operator) -> int:
        if operator not in self.operators:
            self.operators.append(operator)
        return self.operators.index(operator)


def _has_data(tensor: schema.Tensor) -> bool:
    is_external = tensor.extra_tensor_info and tensor.extra_tensor_info.location
    return bool(tensor.allocation_info or tensor.data_buffer_idx or is_external)


def _is_state(tensor: schema.Tensor) -> bool:
    return bool(tensor.allocation_info and tensor.allocation_info.memory_id == STATE_ARENA)


def _relocate(step: Any, index: Any, start: int) -> None:
    """A region that kept its control flow has ExecuTorch's own jumps."""
    if isinstance(step, schema.KernelCall | schema.DelegateCall):
        step.args = [index(each) for each in step.args]
    elif isinstance(step, schema.MoveCall):
        step.move_from, step.move_to = index(step.move_from), index(step.move_to)
    elif isinstance(step, schema.JumpFalseCall):
        step.cond_value_index = index(step.cond_value_index)
        step.destination_instruction += start
    else:
        step.value_index = index(step.value_index)
