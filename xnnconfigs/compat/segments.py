"""Stores once what a .pte holds twice: a table for the fallback kernels and for a delegate.

The format has no name for that, but nothing keeps two of its segments from overlapping. So the
delegate's segment is cut out of the finished file, and pointed into the constants' segment.
"""

import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir._serialize._cord import Cord, FileBackedData
from executorch.exir._serialize._program import _ExtendedHeader
from flatbuffers.number_types import Uint32Flags, Uint64Flags
from flatbuffers.table import Table

_HEADER_AT = 8
# Places in the vtables of program.fbs. ExecuTorch's writer breaks its generated readers.
_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 12, 14, 18
_FIRST_FIELD, _SECOND_FIELD = 4, 6
_ALIGNMENT = 128
_LEAST_BYTES = 2**16
_SPILLED_BYTES = 2**21


@dataclass
class _Segment:
    table: Table
    offset: int
    size: int

    def write(self, head: bytearray) -> None:
        for field, value in ((_FIRST_FIELD, self.offset), (_SECOND_FIELD, self.size)):
            if position := self.table.Offset(field):  # A field that is 0 is not stored.
                struct.pack_into("<Q", head, self.table.Pos + position, value)


def _tables(owner: Table, field: int) -> list[Table]:
    position = owner.Offset(field)
    entries = range(
        owner.Vector(position), owner.Vector(position) + 4 * owner.VectorLen(position), 4
    )
    return [Table(owner.Bytes, owner.Indirect(entry)) for entry in entries]


def share_constants(manager: ExecutorchProgramManager, trailer: int) -> None:
    """A delegate's copy may end in `trailer` further bytes, which nothing reads."""
    sizes = {len(buffer.storage) for buffer in manager.executorch_program.constant_buffer}
    named = manager._named_data.buffers if manager._named_data else ()
    if not any(len(data) - trailer in sizes and len(data) > _LEAST_BYTES for data in named):
        return
    pieces = _pieces(manager._pte_data)
    front = pieces[0][_HEADER_AT:][: _ExtendedHeader.NUM_HEAD_BYTES]
    header = _ExtendedHeader.from_bytes(front)
    first = header.segment_base_offset
    head = bytearray().join(piece for start, piece in pieces.items() if start < first)
    body = {start - first: piece for start, piece in pieces.items() if start >= first}
    program = Table(head, struct.unpack_from("<I", head)[0])
    segments = [
        _Segment(table, *(table.GetSlot(f, 0, Uint64Flags) for f in (_FIRST_FIELD, _SECOND_FIELD)))
        for table in _tables(program, _SEGMENTS)
    ]
    constants = Table(head, program.Indirect(program.Pos + program.Offset(_CONSTANT_SEGMENT)))
    base = segments[constants.GetSlot(_FIRST_FIELD, 0, Uint32Flags)].offset
    offsets = constants.GetVectorAsNumpy(Uint64Flags, constants.Offset(_SECOND_FIELD))
    starts = [base + offset for offset in offsets.tolist()]
    candidates = {t.GetSlot(_SECOND_FIELD, 0, Uint32Flags) for t in _tables(program, _NAMED_DATA)}

    removed = 0
    for index, segment in enumerate(segments):
        start, size = segment.offset, segment.size - trailer
        segment.offset -= removed
        if index in candidates and size in sizes and size > _LEAST_BYTES:
            equals = (s for s in starts if len(body.get(s, b"")) == size)
            copy = next((s for s in equals if _bytes(body[start]).startswith(body[s])), None)
            if copy is not None:
                starts.remove(copy)  # The weight cache tells its weights apart by their address.
                cut = size // _ALIGNMENT * _ALIGNMENT
                body[start], removed = _bytes(body[start])[cut:], removed + cut
                segment.offset, segment.size = copy, size
        segment.write(head)
    header.segment_data_size -= removed
    head[_HEADER_AT : _HEADER_AT + header.length] = header.to_bytes()
    manager._pte_data = Cord(bytes(head))
    for piece in body.values():
        manager._pte_data.append(piece)


def _pieces(file: Cord) -> dict[int, Any]:
    """By where they start. Each constant is a piece of its own."""
    pieces = [piece for piece in file._buffers if len(piece)]
    return dict(zip(accumulate(map(len, pieces), initial=0), pieces, strict=False))


def _bytes(piece: bytes | FileBackedData) -> bytes:
    return piece if isinstance(piece, bytes) else piece.to_bytes()


def spilled(data: bytes) -> bytes | FileBackedData:
    """A large weight waits in a temporary file until the .pte is written."""
    if len(data) < _SPILLED_BYTES:
        return data
    with tempfile.NamedTemporaryFile(prefix="xnnconfigs-", delete=False) as file:
        file.write(data)
    return FileBackedData(file.name, cleanup=True)


def weight_files(manager: ExecutorchProgramManager) -> dict[str, Callable[[IO[bytes]], object]]:
    """What writes each .ptd, by its name."""
    return {name: data.write_to_file for name, data in (manager._tensor_data or {}).items()}


def file_size(manager: ExecutorchProgramManager) -> int:
    """Its `buffer` would join all pieces into one more copy."""
    return len(manager._pte_data)


def add_named_data(edge: EdgeProgramManager, key: str, data: bytes) -> None:
    """Stores bytes in the .pte under a name. The runtime reads only what a delegate asks for."""
    edge._named_data_store.add_named_data(key, data)


def replace_string(manager: ExecutorchProgramManager, method: str, new: str) -> int:
    """Lets a constant method return another string of the same length. Returns its offset."""
    plan = next(each for each in manager.executorch_program.execution_plan if each.name == method)
    value: Any = plan.values[plan.outputs[0]].val
    old, value.string_val = value.string_val.encode(), new
    assert len(old) == len(new.encode())
    pieces = _pieces(manager._pte_data)
    start = next(at for at, piece in pieces.items() if old in _bytes(piece))
    offset = start + _bytes(pieces[start]).index(old)
    pieces[start] = _bytes(pieces[start]).replace(old, new.encode(), 1)
    manager._pte_data, manager._buffer = Cord(), None
    for piece in pieces.values():
        manager._pte_data.append(piece)
    return offset
