"""The figures of a quantized file, from tensors alone."""

import pytest
import torch
from torch import randn

from xnnconfigs.analysis.outputs import Meaning, Measured
from xnnconfigs.checking.accuracy.summary import Accuracy, Basis, Pair
from xnnconfigs.checking.inputs.spans import Route


def accuracy(*outputs, basis=None, max_loss=None):
    pairs = [
        Pair("forward", Measured(index, meaning), got, wanted)
        for index, (meaning, got, wanted) in enumerate(outputs)
    ]
    return Accuracy.of(pairs, basis or Basis("your samples"), max_loss)


def test_a_large_output_does_not_excuse_a_small_one():
    large, small = 1e6 * randn(100), randn(100)
    found = accuracy((Meaning.SIGNAL, large, large), (Meaning.SIGNAL, -small, small))
    assert found.is_over_limit and found.quality.tensor == "output 1" and found.error < 1e-4


def test_a_classifier_gets_kl_and_top_1_and_may_change_few_sure_answers():
    wanted = 3 * torch.eye(4).repeat(10, 1)
    got = torch.cat([wanted[:5].roll(1, 1), wanted[5:]])
    found = accuracy((Meaning.CLASSES, got, wanted))
    kl = torch.nn.functional.kl_div(got.log_softmax(1), wanted.softmax(1), reduction="batchmean")
    assert found.quality.divergence == pytest.approx(float(kl)) and kl < 0.5
    assert (found.quality.agreement, found.quality.samples) == (35 / 40, 40)
    assert found.is_over_limit and "5 of the 40" in found.problem
    assert not accuracy((Meaning.CLASSES, got, wanted), max_loss=0.5).is_over_limit


def test_embeddings_with_a_high_cosine_may_still_change_their_neighbours():
    wanted = 10 + randn(64, 32)
    found = accuracy((Meaning.EMBEDDING, wanted + randn(64, 32), wanted))
    assert found.cosine > 0.99 and found.quality.neighbours < 0.7


@pytest.mark.parametrize("meaning", [Meaning.SIGNAL, Meaning.LOGITS, Meaning.EMBEDDING])
def test_a_nan_in_the_file_fails(meaning):
    wanted = randn(4, 8)
    got = wanted.index_fill(1, torch.tensor([3]), torch.nan)
    assert accuracy((meaning, got, wanted)).is_over_limit


def test_a_figure_says_what_it_rests_on():
    x, basis = randn(8, 4), Basis("made-up pictures", is_synthetic=True, has_calibrated=True)
    text = str(accuracy((Meaning.CLASSES, x, x), basis=basis))
    assert all(words in text for words in ("8 samples", "too few", "synthetic", "same that"))
    assert not accuracy((Meaning.CLASSES, x.repeat(4, 1), x.repeat(4, 1))).caveats


def test_what_cannot_be_compared_gives_no_figure():
    assert accuracy((Meaning.SIGNAL, randn(3), randn(4))) is None


def test_a_walk_does_not_list_a_large_range():
    spans = Route(2**31, [100], 1, 4).first_pass(50)
    assert len(spans) <= 50 and spans[-1].stop == 2**31 and range(100, 101) in spans
