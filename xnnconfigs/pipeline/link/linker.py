"""Turns a routine, and the lowered regions that it calls, into one method of the file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from executorch.exir import schema
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.core.routine import (
    Branch,
    Loop,
    RegionCall,
    Routines,
    Scan,
    Slot,
    StepBlock,
    regions_of,
    steps_in,
)
from xnnconfigs.pipeline.link import arena
from xnnconfigs.pipeline.link.assembler import Assembler, InstructionOrigin, Operand

_DYNAMIC = schema.TensorShapeDynamism.DYNAMIC_BOUND
Operands = dict[Slot, Operand]


@dataclass(frozen=True)
class LinkedMethod:
    plan: schema.ExecutionPlan
    origins: dict[int, InstructionOrigin]


def link(
    name: str,
    routines: Routines,
    plans: Mapping[str, schema.ExecutionPlan],
    planner: MemoryPlanningPass,
) -> LinkedMethod:
    """`planner` says whether the file holds memory for the method's inputs and outputs."""
    code, linker = Assembler(), _Linker(routines, plans)
    inputs = [code.value(replace(each)) for each in linker.declared_inputs(name)]
    if planner.alloc_graph_input:
        inputs = [code.stored(x) if isinstance(x.largest, schema.Tensor) else x for x in inputs]
    outputs = linker.call(code, name, inputs)
    code.keep(outputs)
    unplanned = [] if planner.alloc_graph_output else [s for x in outputs for s in x.storages]
    size = arena.place([s for s in code.storages if s not in unplanned], planner.alignment)
    indices = [each.index for each in inputs], [each.index for each in outputs]
    instructions = [schema.Instruction(step) for step in code.code]
    plan = schema.ExecutionPlan(
        name=name,
        container_meta_type=plans[regions_of(name, routines)[-1]].container_meta_type,
        values=code.values,
        inputs=indices[0],
        outputs=indices[1],
        chains=[schema.Chain(*indices, instructions, None)],
        operators=code.operators,
        delegates=code.delegates,
        non_const_buffer_sizes=[0, size, *[code.state_bytes] * bool(code.state_bytes)],
    )
    return LinkedMethod(plan, code.origins)


@dataclass(frozen=True)
class _Linker:
    routines: Routines
    plans: Mapping[str, schema.ExecutionPlan]

    def declared_inputs(self, name: str) -> list[schema.KernelTypes]:
        """Each is as the last region that takes it declares it."""
        if name not in self.routines:
            return [self.plans[name].values[index].val for index in self.plans[name].inputs]
        routine, found = self.routines[name], dict[Slot, schema.KernelTypes]()
        for step in steps_in(routine.body):
            if isinstance(step, RegionCall) and not set(step.inputs).isdisjoint(routine.inputs):
                found |= dict(zip(step.inputs, self.declared_inputs(step.region), strict=False))
        return [found[slot] for slot in routine.inputs if slot in found]

    def call(self, code: Assembler, name: str, inputs: Sequence[Operand]) -> list[Operand]:
        if name not in self.routines:
            return code.region(self.plans[name], inputs)
        routine = self.routines[name]
        return self._block(code, routine.body, dict(zip(routine.inputs, inputs, strict=True)))

    def _block(self, code: Assembler, block: StepBlock, known: Operands) -> list[Operand]:
        for step in block.steps:
            if isinstance(step, RegionCall):
                outputs = self.call(code, step.region, [known[slot] for slot in step.inputs])
                known.update(zip(step.outputs, outputs, strict=True))
            elif isinstance(step, Branch):
                self._branch(code, step, known)
            elif isinstance(step, Loop):
                self._loop(code, step, known)
            else:
                self._scan(code, step, known)
        return [known[slot] for slot in block.results]

    def _branch(self, code: Assembler, branch: Branch, known: Operands) -> None:
        joined = [code.value(schema.Null()) for _ in branch.outputs]
        jump, sides = code.jump_unless(known[branch.condition]), []
        for block in (branch.then, branch.otherwise):
            sides.append(self._block(code, block, known))
            for result, target in zip(sides[-1], joined, strict=True):
                code.move(result, target)
            skipped, is_first = jump, block is branch.then
            if is_first and (branch.otherwise.steps or joined):
                jump = code.jump_unless(None)
            code.land(skipped)
        for slot, target, first, second in zip(branch.outputs, joined, *sides, strict=True):
            largest = _larger(first.largest, second.largest)
            # The runtime checks at loading that a list of tensors holds tensors.
            code.values[target.index] = schema.EValue(replace(largest, allocation_info=None))
            known[slot] = Operand(target.index, largest, first.storages + second.storages)

    def _carried(self, code: Assembler, loop: Loop | Scan, known: Operands) -> list[Operand]:
        for slot, initial in zip(loop.carried, loop.initial, strict=True):
            known[slot] = code.tensor(known[initial].largest)
            code.copy(known[initial], known[slot])
        return [known[slot] for slot in loop.carried]

    def _loop(self, code: Assembler, loop: Loop, known: Operands) -> None:
        carried = self._carried(code, loop, known)
        with code.repeating():
            end = code.jump_unless(self._block(code, loop.condition, known)[0])
            _carry_on(code, self._block(code, loop.body, known), carried)
        code.land(end)

    def _scan(self, code: Assembler, scan: Scan, known: Operands) -> None:
        carried = self._carried(code, scan, known)
        sequences = [known[slot] for slot in scan.sequences]
        zero, one, index, count = (code.value(schema.Int(n)) for n in (0, 1, 0, 0))
        goes_on, start = code.value(schema.Bool(False)), len(code.code)
        code.kernel("aten::sym_size.int", sequences[0], zero, count)
        code.move(zero, index)
        with code.repeating():
            code.kernel("executorch_prim::lt.Scalar", index, count, goes_on)
            end = code.jump_unless(goes_on)
            for slot, sequence in zip(scan.rows, sequences, strict=True):
                sizes = sequence.largest.sizes[1:]
                row = known[slot] = code.tensor(sequence.largest, **_shape(sizes))
                code.kernel("aten::select_copy.int_out", sequence, zero, index, row, row)
            results = self._block(code, scan.body, known)
            for slot, result in zip(scan.stacked, results[len(carried) :], strict=True):
                sizes = [sequences[0].largest.sizes[0], *result.largest.sizes]
                known[slot] = code.tensor(result.largest, **_shape(sizes), shape_dynamism=_DYNAMIC)
                known[slot].storages[0].first = start
                if result.largest.shape_dynamism == _DYNAMIC:
                    _resize(code, known[slot], [count, *_sizes_of(code, result)])
                code.kernel("executorch_prim::et_copy_index.tensor", known[slot], result, index)
            _carry_on(code, results[: len(carried)], carried)
            code.kernel("executorch_prim::add.Scalar", index, one, index)
        code.land(end)
        for stack in (known[slot] for slot in scan.stacked):  # There may have been no round.
            _resize(code, stack, [count, *_sizes_of(code, stack)[1:]])


def _carry_on(code: Assembler, results: list[Operand], carried: list[Operand]) -> None:
    for result, target in zip(results, carried, strict=True):
        larger = _larger(target.largest, result.largest)
        target.largest.sizes, target.largest.shape_dynamism = larger.sizes, larger.shape_dynamism
        target.storages[0].size = arena.bytes_of(larger)
        code.copy(result, target)


def _larger(first: schema.Tensor, second: schema.Tensor) -> schema.Tensor:
    """Returns a tensor that can hold either."""
    is_alike = (first.sizes, first.shape_dynamism) == (second.sizes, second.shape_dynamism)
    sizes = list(map(max, first.sizes, second.sizes))
    return replace(
        first, sizes=sizes, shape_dynamism=first.shape_dynamism if is_alike else _DYNAMIC
    )


def _shape(sizes: list[int]) -> dict[str, list[int]]:
    return {"sizes": sizes, "dim_order": list(range(len(sizes)))}


def _sizes_of(code: Assembler, tensor: Operand) -> list[Operand]:
    sizes = [code.value(schema.Int(0)) for _ in tensor.largest.sizes]
    for dim, size in enumerate(sizes):
        code.kernel("aten::sym_size.int", tensor, code.value(schema.Int(dim)), size)
    return sizes


def _resize(code: Assembler, tensor: Operand, sizes: list[Operand]) -> None:
    """`empty.out` sets the sizes, and leaves the elements."""
    listed = code.value(schema.IntList([size.index for size in sizes]))
    code.kernel("aten::empty.out", listed, code.value(schema.Null()), tensor, tensor)
