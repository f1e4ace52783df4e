"""The editor, and the order of rewrites. Nothing here is lowered."""

import warnings

import pytest
import torch
from torch import randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, registry, workspace
from xnnconfigs import Refusal, fx, match, rewrite
from xnnconfigs.analysis.program_state import stored
from xnnconfigs.pipeline.prepare.run import RewriteLog, apply
from xnnconfigs.pipeline.prepare.settings import RewriteSettings

aten = torch.ops.aten


def applied(body, program, op=aten.sin.default):
    space, tally = workspace(program), RewriteLog()
    space.tidy()
    before = str(space.graph)
    apply(rewrite(op, name="mine")(body), space, RewriteSettings(), tally)
    return space, tally, before


def counter():
    net = Net(lambda m, x: x.sin().cos() * m.count.add_(1), count=torch.ones(4))
    return export(net, randn(3, 4), dynamic=({0: Dim("rows", max=9)},))


def test_calls_constants_sizes_and_state():
    def body(graph, node):
        (x,), buffer = node.args, next(iter(node.graph.nodes))
        two = graph.constant(torch.tensor(2.0))
        assert graph.call(aten.mul.Tensor, x, two) is graph.call(aten.mul.Tensor, x, two)
        assert (graph.value(two), graph.value(buffer), graph.value(x)) == (2, None, None)
        assert (graph.size(x, 1), fx.op(graph.size(x, 0))) == (4, aten.sym_size.int)
        assert graph.is_state(buffer) and fx.op(graph.final_state(buffer)) is aten.add.Tensor
        return graph.call(aten.mul.Tensor, x, two)

    x = randn(5, 4)
    torch.testing.assert_close(applied(body, counter())[0].finish().module()(x), (2 * x).cos() * 2)


def test_a_list_replaces_each_result_that_is_read():
    def body(graph, node):
        return [graph.call(aten.amin.default, node.args[0], [1])]

    program, x = export(lambda x: x.max(1).values * 2, randn(3, 4)), randn(3, 4)
    space, tally, _ = applied(body, program, aten.max.dim)
    assert tally.fired["mine"] == 1
    torch.testing.assert_close(space.finish().module()(x), x.amin(1) * 2)


def replace(graph, node):
    graph.replace(node, graph.call(aten.neg.default, node.args[0]))


def by_hand(graph, node):
    node.replace_all_uses_with(graph.call(aten.neg.default, node.args[0]))
    node.target = aten.tan.default


def restate(graph, node):
    buffer = next(iter(node.graph.nodes))
    assert graph.reshape_state(buffer, lambda data: data.view(2, 2))
    graph.set_state(buffer, graph.call(aten.neg.default, buffer))


def assert_a_size(graph, node):
    count = graph.call(aten.sum.default, graph.call(aten.gt.Scalar, node.args[0], 0))
    graph.promise(graph.call(aten.item.default, count), 0, 3)


@pytest.mark.parametrize("edit", [replace, by_hand, restate, assert_a_size])
@pytest.mark.parametrize("raises", [False, True])
def test_a_refusal_undoes_the_edits(edit, raises):
    def body(graph, node):
        edit(graph, node)
        if raises:
            raise Refusal("second thoughts")
        return Refusal("second thoughts")

    space, tally, before = applied(body, counter())
    assert str(space.graph) == before
    assert stored(space.program, "count").shape == (4,)
    assert [denial.refusal.reason for _, denial in tally.near_misses] == ["second thoughts"]


@pytest.mark.parametrize(
    ("order", "seen"),
    [({}, False), ({"before": "scalar_folding"}, True), ({"after": ["rope"]}, False)],
)
def test_before_puts_a_rewrite_among_the_built_ins(order, seen):
    found = []
    spy = rewrite(aten.mul.Tensor, name="spy", **order)(lambda graph, node: found.append(node))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(registry=registry(spy))
    partitioner.prepare(export(lambda x: x * 0.5, randn(4)))
    assert bool(found) == seen


def test_after_and_an_order_that_cannot_be_met():
    first, second = rewrite(name="first", after="second")(print), rewrite(name="second")(print)
    assert [c.name for c in registry(first, second).configs][-2:] == ["second", "first"]
    with pytest.raises(xnnconfigs.PluginError, match=r"No order meets .* 'torn'"):
        registry(rewrite(name="torn", before="attention", after="rope")(print))


@pytest.mark.parametrize("argument", ["requires", "overrides", "before", "after"])
def test_a_misspelled_name_is_warned_of(argument):
    config = rewrite(name="mine", **{argument: "atention"})(print)
    with pytest.warns(UserWarning, match=f"in {argument}=.*Did you mean 'attention'"):
        xnnconfigs.ExtendedXnnpackPartitioner(registry=registry(config))
    with warnings.catch_warnings(action="error"):
        xnnconfigs.ExtendedXnnpackPartitioner()


def test_matching_looks_at_every_argument():
    def several(x):
        floored = torch.div(x, 2, rounding_mode="floor")
        return x + 2, x.add(2, alpha=3), x / 2, floored, 2 / x, x * x, 1 / x

    plus, scaled, half, floored, inverse, square, one = fx.results(export(several, randn(4)).graph)
    x = plus.args[0]
    assert list(match.sum(plus)) == [(x, 2), (2, x)]
    assert (list(match.quotient(half)), list(match.quotient(inverse))) == ([(x, 2)], [(2, x)])
    assert list(match.sum(scaled)) == list(match.quotient(floored)) == []
    assert (match.power(square), match.power(one)) == (match.Power(x, 2), match.Power(x, -1))


def test_a_packet_names_each_overload_that_has_no_out_argument():
    ops = registry(rewrite(aten.to, aten.max, name="mine")(print)).configs[-1].ops
    assert aten.to.dtype_layout in ops
    assert aten.max.dim in ops and aten.max.dim_max not in ops


def test_a_graph_pass_looks_at_the_graph_once_and_then_at_each_node():
    looks = []

    @xnnconfigs.graph_pass(torch.ops.aten.neg.default, name="mine.negations")
    def negations(graph, whole):
        looks.append(len(whole.find_nodes(op="call_function", target=torch.ops.aten.neg.default)))
        return lambda node: graph.call(torch.ops.aten.mul.Tensor, node.args[0], -1.0)

    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(registry=registry(negations))
    prepared = partitioner.prepare(export(lambda x: (-x).sin().neg(), x := randn(4)))
    assert looks == [2] and partitioner.report.fired["mine.negations"] == 2
    torch.testing.assert_close(prepared.module()(x), x.sin())
