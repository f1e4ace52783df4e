"""Contracts with private names, and with behaviour that ExecuTorch does not document."""

import inspect
import operator
import re
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition import config as stock
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import lowered_backend_module, to_edge
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.utils import is_identical_graph
from executorch.runtime import Runtime
from torch import randn

import xnnconfigs
from tests.helpers import export, runner
from xnnconfigs.compat import messages, names, versions
from xnnconfigs.compat.assertions import raise_lower_limits
from xnnconfigs.compat.backend_id import BackendId, discard_fused_copy
from xnnconfigs.compat.guards import keep_bounds
from xnnconfigs.compat.kernels import has_kernel, kernel_names
from xnnconfigs.compat.names import STOCK_OPTIONS
from xnnconfigs.pipeline.serialize.backend import XnnconfigsPreprocess

aten = torch.ops.aten


def test_private_names_are_imported_in_one_place():
    for path in Path(xnnconfigs.__file__).parent.rglob("*.py"):
        found = re.search(r"(from|import) (torch|executorch)\S*\._", path.read_text())
        assert path.parent.name == "compat" or not found, path


def test_ops():
    assert names.aten_op(names.exir_ops.edge.aten.sin.default) is aten.sin.default
    assert [a.name for a in names.schema_of(aten.sin.default).arguments] == ["self"]
    assert isinstance(aten.sin, names.OpOverloadPacket)
    assert isinstance(aten.sin.default, names.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, names.HigherOrderOperator)
    assert aten.silu.default in names.decomposition_table()
    assert names.tree_map_only(int, str, names.tree_leaves([(1,), 2.0])) == ["1", 2.0]


def test_fake_tensors_and_symbols():
    program = export(lambda x: x.nonzero(), randn(5))
    fake = next(iter(program.graph.nodes)).meta["val"]
    mode = names.detect_fake_mode([fake])
    assert isinstance(fake, names.FakeTensor) and isinstance(mode, names.FakeTensorMode)
    with mode, names.enable_python_dispatcher():
        first = fake.nonzero().shape[0].node.expr
        names.forget_unbacked_sizes(fake)
        assert fake.nonzero().shape[0].node.expr != first
    half = names.bound_sympy(names.FloorDiv(first, 2), mode.shape_env.var_to_range)
    assert half == names.ValueRanges(0, 2)
    assert names.ConstantSource("size").source_name == "size"


def test_serialization():
    store = names.NamedDataStore()
    store.add_named_data("key", b"data", 16)
    assert "key" in store.get_named_data_store_output().pte_data
    program = names.deserialize_pte_binary(
        xnnconfigs.lower(export(torch.sin, randn(4))).buffer
    ).program
    graph = names.flatbuffer_to_json(program.backend_delegate_data[0].data)
    assert [node["xnode_union_type"] for node in graph["xnodes"]] == ["XNNSin"]
    assert len(names.XNNPACKPassManager(None).passes) == 18


def test_our_backend_id_finds_us_and_then_reads_as_stocks():
    by_name = {backend.__name__: backend for backend in BackendDetails.__subclasses__()}
    ours = BackendId.finding(XnnconfigsPreprocess)
    assert (by_name[ours], by_name["XnnpackBackend"]) == (XnnconfigsPreprocess, XnnpackBackend)
    ours.serialized = True
    assert {ours} == {"XnnpackBackend"}


def test_a_partitioner_may_change_a_number():
    first, second = (export(lambda x, n=n: x + n, randn(4)).graph_module for n in (0, 1))
    assert is_identical_graph(first, second)


def test_an_unsupported_version_is_named(monkeypatch):
    monkeypatch.setitem(versions.SUPPORTED, "executorch", "0.7")
    with pytest.raises(ImportError, match=r"needs executorch 0.7.x, and found 1.6"):
        versions.require_supported.__wrapped__()


def test_we_know_each_option_that_stocks_configs_read():
    kinds = {base for config in stock.ALL_PARTITIONER_CONFIGS for base in config.__mro__[:-2]}
    source = "".join(map(inspect.getsource, kinds))
    assert set(re.findall(r'(?<!\.)kwargs\.get\(\s*"(\w+)"', source)) == set(STOCK_OPTIONS)


@pytest.mark.parametrize(
    ("config", "function", "x", "topic"),
    [
        (stock.SigmoidConfig, torch.sigmoid, randn(4).double(), messages.Topic.GENERAL),
        (stock.PowConfig, lambda x: x**3, randn(4), messages.Topic.ARGUMENT),
        (stock.MeanDimConfig, lambda x: x.mean(0), randn(4, 2), messages.Topic.RANK),
    ],
)
def test_upstream_keeps_its_reason_in_words_that_we_know(config, function, x, topic):
    program, instance = to_edge(export(function, x)).exported_program(), config()
    instance.set_enabled_precision_types(None)
    node = program.graph.output_node().args[0][0]
    assert not instance.check_constraints(node, program)
    reason = messages.last_reason(instance, node)
    assert reason and messages.topic_of(reason) is topic


def test_a_delegates_copy_is_a_submodule_named_after_its_tag():
    module = to_edge(export(torch.sin, randn(4))).exported_program().graph_module
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    lowered_backend_module.create_submodule_from_nodes(module, calls, "tag7")
    assert [name for name, _ in module.named_children() if "tag7" in name]
    discard_fused_copy(module, "tag7")
    assert not [name for name, _ in module.named_children() if "tag7" in name]


def test_a_raised_assertion_lets_strides_be_ordered_and_is_not_emitted():
    program = export(lambda x: x.nonzero(), randn(5))
    (check,) = program.graph.find_nodes(op="call_function", target=operator.ge)
    raise_lower_limits(program.graph, {check.args[0].meta["val"].node.expr: 1})
    assert check.args[1] == 1
    run = runner(to_edge(program).to_executorch().buffer)
    assert run(torch.zeros(5))[0].shape == (0, 1)


def test_a_convolutions_guard_is_known_by_its_place():
    length = torch.export.Dim("length", min=16, max=3000)
    program = export(torch.nn.Conv1d(80, 2, 3), randn(1, 80, 100), dynamic=({2: length},))
    keep_bounds(program)
    size = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[2].node
    assert any("20480" in str(guard.expr) for guard in size.shape_env.guards)
    assert size.shape_env.var_to_range[size.expr] == names.ValueRanges(16, 3000)


def test_the_lists_of_kernels_are_the_runtimes():
    runner(xnnconfigs.lower(export(torch.sin, randn(4))).buffer)  # It loads the quantized ones.
    registered = Runtime.get().operator_registry.operator_names
    assert kernel_names() <= registered
    primitives = ("aten::sym_", "aten::_local_scalar_dense")
    ours = {name for name in registered if name.startswith("aten::")} - kernel_names()
    assert [name for name in ours if not name.startswith(primitives)] == []
    assert has_kernel(aten.cumsum.default) and not has_kernel(aten.addmv.default)
    assert has_kernel(aten.pow.Tensor_Scalar) and has_kernel(aten.pow.Scalar)
