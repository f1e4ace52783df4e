from types import SimpleNamespace

import pytest
import torch
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

from xnnconfigs.compat.names import deserialize_pte_binary
from xnnconfigs.compat.segments import file_size, share_constants

pytestmark = pytest.mark.unit


TRAILER = 16


def contents(seed, size=2**17 + 64):
    return (
        torch.randint(256, (size,), generator=torch.Generator().manual_seed(seed))
        .byte()
        .numpy()
        .tobytes()
    )


def shared(constants, named):
    """Returns the bytes that were saved, and the named data that the file then gives."""
    store, empty = NamedDataStore(), schema.SubsegmentOffsets(0, [])
    for name, data in named.items():
        store.add_named_data(name, data, 16)
    buffers = [schema.Buffer(data) for data in (b"", *constants)]
    program = schema.Program(0, [], buffers, [], [], empty)
    output = store.get_named_data_store_output()
    file = serialize_pte_binary(PTEFile(program, named_data=output), extract_delegate_segments=True)
    manager = SimpleNamespace(executorch_program=program, _named_data=output, _pte_data=file)
    before = file_size(manager)
    share_constants(manager, TRAILER)
    read = deserialize_pte_binary(bytes(manager._pte_data))
    stored = [
        each.storage[: len(data)]
        for each, data in zip(read.program.constant_buffer[1:], constants, strict=True)
    ]
    assert stored == constants
    entries = read.named_data.pte_data.items()
    return before - file_size(manager), {
        n: read.named_data.buffers[e.buffer_index] for n, e in entries
    }


def test_a_table_is_stored_once_and_its_neighbours_stay_whole():
    table, others = contents(0), {"before": contents(1), "after": contents(2, 99)}
    named = {"before": others["before"], "table": table + bytes(TRAILER), "after": others["after"]}
    saved, found = shared([contents(3, 40), table], named)
    assert saved == 2**17 and found == others | {"table": table}


def test_a_table_that_differs_in_its_last_byte_is_kept():
    table = contents(0)
    named = {"table": table[:-1] + bytes([table[-1] ^ 1]) + bytes(TRAILER)}
    assert shared([table], named) == (0, named)
