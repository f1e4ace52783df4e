from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import integers, law
from xnnconfigs.errors import LoweringWarning
from xnnconfigs.hub.decoders.rules import BANNED, Rules

pytestmark = pytest.mark.unit


TOKEN = st.integers(0, 4)
TOKENS = st.lists(TOKEN, min_size=1, max_size=3)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "repetition_penalty": st.sampled_from([0.8, 1.3]),
        "no_repeat_ngram_size": st.integers(1, 3),
        "encoder_no_repeat_ngram_size": st.integers(1, 3),
        "bad_words_ids": st.lists(TOKENS, max_size=2).map(lambda words: [[3, 1], *words]),
        "sequence_bias": st.dictionaries(TOKENS.map(tuple), st.just(-2.5), min_size=1, max_size=3),
        "min_length": st.integers(1, 6),
        "forced_bos_token_id": st.just(5),
        "forced_eos_token_id": st.just(5),
        "suppress_tokens": TOKENS,
        "begin_suppress_tokens": TOKENS,
    },
)


@pytest.fixture(scope="module")
def model():
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 2, "num_layers": 1, "num_heads": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=6, **sizes))


def rules_of(config):
    model = SimpleNamespace(generation_config=config, config=transformers.T5Config())
    return Rules.of(model, 99, has_source_tokens=True)


@law
@given(SETTINGS, st.lists(TOKEN, min_size=1, max_size=6), st.lists(TOKEN, min_size=1, max_size=5))
def test_they_give_what_transformers_processors_give(model, settings, text, source):
    config = transformers.GenerationConfig(eos_token_id=2, pad_token_id=0, max_length=6, **settings)
    config._eos_token_tensor = torch.tensor([2])
    text, source, logits = torch.tensor(text), torch.tensor(source), randn(6)
    processors = model._get_logits_processor(config, 1, source[None], device="cpu")
    wanted = processors(text[None], logits[None].clone())[0]
    got = rules_of(config)(logits, text, torch.tensor([1]), source)
    torch.testing.assert_close(got, wanted.clamp(min=BANNED))


def test_new_tokens_count_from_the_prompts_end():
    rules = rules_of(
        transformers.GenerationConfig(eos_token_id=2, min_new_tokens=2, max_new_tokens=5)
    )
    prompt = torch.tensor([3])
    assert [rules(torch.zeros(6), integers(n), prompt)[2] < 0 for n in (3, 4, 5)] == [1, 1, 0]
    assert rules.longest(prompt) == 8 and not rules_of(transformers.GenerationConfig(max_length=9))


def test_a_rule_that_is_left_out_is_named():
    with pytest.warns(LoweringWarning, match="guidance_scale"):
        rules_of(transformers.GenerationConfig(guidance_scale=2))
