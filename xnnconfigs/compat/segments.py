"""Stores once what a .pte holds twice: a table for the fallback kernels and for a delegate.

The format has no name for that, but nothing keeps two of its segments from overlapping. So the
delegate's segment is cut out of the finished file, and pointed into the constants' segment.
"""

import struct
from dataclasses import dataclass

from executorch.exir import ExecutorchProgramManager
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._program import _ExtendedHeader
from flatbuffers.number_types import Uint32Flags, Uint64Flags
from flatbuffers.table import Table

_HEADER_AT = 8
# Places in the vtables of program.fbs. ExecuTorch's writer breaks its generated readers.
_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 12, 14, 18
_FIRST_FIELD, _SECOND_FIELD = 4, 6
_ALIGNMENT = 128
_LEAST_BYTES = 2**16


@dataclass
class _Segment:
    table: Table
    offset: int
    size: int

    def write(self, head: bytearray) -> None:
        for field, value in ((_FIRST_FIELD, self.offset), (_SECOND_FIELD, self.size)):
            if place := self.table.Offset(field):  # A field that is 0 is not stored.
                struct.pack_into("<Q", head, self.table.Pos + place, value)


def _tables(owner: Table, field: int) -> list[Table]:
    place = owner.Offset(field)
    entries = range(owner.Vector(place), owner.Vector(place) + 4 * owner.VectorLen(place), 4)
    return [Table(owner.Bytes, owner.Indirect(entry)) for entry in entries]


def share_constants(manager: ExecutorchProgramManager, trailer: int) -> None:
    """A delegate's copy may end in `trailer` further bytes, which nothing reads."""
    sizes = {len(buffer.storage) for buffer in manager.executorch_program.constant_buffer}
    named = manager._named_data.buffers if manager._named_data else ()
    if not any(len(data) - trailer in sizes and len(data) > _LEAST_BYTES for data in named):
        return
    whole = memoryview(bytes(manager._pte_data))
    header = _ExtendedHeader.from_bytes(
        whole[_HEADER_AT:][: _ExtendedHeader.NUM_HEAD_BYTES].tobytes()
    )
    head, body = bytearray(whole[: header.segment_base_offset]), whole[header.segment_base_offset :]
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

    pieces, kept_from, removed = [], 0, 0
    for index, segment in enumerate(segments):
        start, size = segment.offset, segment.size - trailer
        segment.offset -= removed
        if index in candidates and size in sizes and size > _LEAST_BYTES:
            data = body[start : start + size].tobytes()
            twin = next((s for s in starts if body[s : s + size].tobytes() == data), None)
            if twin is not None:
                starts.remove(twin)  # The weight cache tells its weights apart by their address.
                cut = size // _ALIGNMENT * _ALIGNMENT
                pieces.append(body[kept_from:start])
                kept_from, removed = start + cut, removed + cut
                segment.offset, segment.size = twin, size
        segment.write(head)
    header.segment_data_size -= removed
    head[_HEADER_AT : _HEADER_AT + header.length] = header.to_bytes()
    manager._pte_data = Cord(b"".join([head, *pieces, body[kept_from:]]))


def file_size(manager: ExecutorchProgramManager) -> int:
    """Its `buffer` would join all pieces into one more copy."""
    return len(manager._pte_data)
