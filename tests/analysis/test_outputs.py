import pytest
from torch import nn, randn

from tests.graphs import Traced, calls_of, integers, spelled
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.outputs import Meaning

pytestmark = pytest.mark.unit


def traced(text):
    parts = {"table": nn.Embedding(11, 4), "head": nn.Linear(4, 11), "few": nn.Linear(4, 3)}
    function = spelled(f"lambda m, ids: (x := m.table(ids), {text})[1]")
    return Traced(function, integers(2, 5), **parts, bonus=randn(11)).snapshot


def test_each_result_has_its_meaning():
    wanted = {
        "m.head(x)": Meaning.LOGITS,
        "F.pad(m.head(x)[:, -1:] + m.bonus, (0, 2))": Meaning.SIGNAL,
        "m.head(x)[:, -1:] + m.bonus": Meaning.LOGITS,
        "m.few(x).log_softmax(-1)": Meaning.LOGITS,
        "m.few(x[:, 0]).log_softmax(1)": Meaning.CLASSES,
        "m.few(x).softmax(-1)": Meaning.PROBABILITIES,
        "m.few(x.mean(1))": Meaning.LIKELY_CLASSES,
        "m.few(x).relu()": Meaning.SCORES,
        "F.normalize(x, dim=-1)": Meaning.EMBEDDING,
        "m.few(x)[..., :1]": Meaning.SIGNAL,
        "x.sin()": Meaning.SIGNAL,
        "ids + 1": Meaning.CHOICE,
    }
    snapshot = traced(f"[{', '.join(wanted)}]")
    assert outputs.vocabularies([snapshot]) == {11}
    found = [each.meaning for each in outputs.measured(snapshot, {11})]
    assert dict(zip(wanted, found, strict=True)) == wanted


@pytest.mark.parametrize("text", ["m.head(x).topk(2)", "m.head(x).argmax(-1)", "m.head(x) > 0"])
def test_a_selection_is_measured_on_what_it_selects_from(text):
    snapshot = traced(text)
    (found,) = outputs.measured(snapshot, {11})
    assert [found.node_in(snapshot)] == calls_of(snapshot.graph, "linear")
    assert found.label == "what output 0 is selected from"


def test_a_ranking_of_rows_before_a_layer_is_found_and_a_router_is_not():
    picked = traced("m.head(x[0, m.few(x)[0].amax(-1).topk(2)[1]])")
    (found,) = outputs.ranked_sources(picked)
    assert [found.node_in(picked)] == calls_of(picked.graph, "amax")
    assert not outputs.ranked_sources(traced("m.head(x * m.few(x).softmax(-1).topk(1)[0])"))
    assert not outputs.ranked_sources(traced("m.few(x).topk(2, 1)"))
