"""Contracts with private names, and with behaviour that ExecuTorch does not document."""

import re
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.utils import is_identical_graph
from torch import randn

import xnnconfigs
from tests.helpers import export
from xnnconfigs import _private
from xnnconfigs.serialize.backend import XnnconfigsPreprocess, _BackendId

aten = torch.ops.aten


def test_private_names_are_imported_in_one_place():
    for path in Path(xnnconfigs.__file__).parent.rglob("*.py"):
        found = re.search(r"(from|import) (torch|executorch)\S*\._", path.read_text())
        assert path.name == "_private.py" or not found, path


def test_ops():
    assert _private.aten_op(_private.exir_ops.edge.aten.sin.default) is aten.sin.default
    assert [a.name for a in _private.schema_of(aten.sin.default).arguments] == ["self"]
    assert isinstance(aten.sin, _private.OpOverloadPacket)
    assert isinstance(aten.sin.default, _private.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, _private.HigherOrderOperator)
    assert aten.silu.default in _private.decomposition_table()
    assert _private.tree_map_only(int, str, _private.tree_leaves([(1,), 2.0])) == ["1", 2.0]


def test_fake_tensors_and_symbols():
    program = export(lambda x: x.nonzero(), randn(5))
    fake = next(iter(program.graph.nodes)).meta["val"]
    mode = _private.detect_fake_mode([fake])
    assert isinstance(fake, _private.FakeTensor) and isinstance(mode, _private.FakeTensorMode)
    with mode, _private.enable_python_dispatcher():
        first = fake.nonzero().shape[0].node.expr
        _private.forget_unbacked_sizes(fake)
        assert fake.nonzero().shape[0].node.expr != first
    half = _private.bound_sympy(_private.FloorDiv(first, 2), mode.shape_env.var_to_range)
    assert half == _private.ValueRanges(0, 2)
    assert _private.ConstantSource("size").source_name == "size"


def test_serialization():
    store = _private.NamedDataStore()
    store.add_named_data("key", b"data", 16)
    assert "key" in store.get_named_data_store_output().pte_data
    program = _private.deserialize_pte_binary(
        xnnconfigs.lower(export(torch.sin, randn(4))).buffer
    ).program
    graph = _private.flatbuffer_to_json(program.backend_delegate_data[0].data)
    assert [node["xnode_union_type"] for node in graph["xnodes"]] == ["XNNSin"]
    assert len(_private.XNNPACKPassManager(None).passes) == 18


def test_our_backend_id_finds_us_and_then_reads_as_stocks():
    by_name = {backend.__name__: backend for backend in BackendDetails.__subclasses__()}
    ours = _BackendId("XnnpackBackend")
    assert (by_name[ours], by_name["XnnpackBackend"]) == (XnnconfigsPreprocess, XnnpackBackend)
    ours.serialized = True
    assert {ours} == {"XnnpackBackend"}


def test_a_partitioner_may_change_a_number():
    first, second = (export(lambda x, n=n: x + n, randn(4)).graph_module for n in (0, 1))
    assert is_identical_graph(first, second)


def test_an_unsupported_version_is_named(monkeypatch):
    from xnnconfigs import versions

    monkeypatch.setitem(versions.SUPPORTED, "executorch", "0.7")
    with pytest.raises(ImportError, match=r"needs executorch 0.7.x, and found 1.6"):
        versions.require_supported.__wrapped__()
