"""What a decoder's file stores, and where a call may start."""

import copy

import pytest
import torch
from executorch.runtime import Runtime

from tests.hub import models
from tests.hub.families import FAMILIES
from xnnconfigs import hub
from xnnconfigs.errors import InputError
from xnnconfigs.hub.decoders import forms, recurrence
from xnnconfigs.hub.request import ExportRequest
from xnnconfigs.hub.run import export
from xnnconfigs.hub.task import Sizes

pytestmark = pytest.mark.slow
IDS = torch.randint(3, 300, (1, 64), generator=torch.Generator().manual_seed(0))


def stepper(manager):
    program = Runtime.get().load_program(manager.buffer)

    def step(start, end, ids=IDS):
        inputs = [ids[:, start:end].contiguous(), torch.arange(start, end)]
        return program.load_method("forward").execute(inputs)[0].clone()

    return step


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_a_recurrent_state_refuses_to_go_back_and_is_whole_afterwards():
    model = FAMILIES["LFM2"].built()
    step, wanted = stepper(hub.export(model, capacity=16)), model(IDS).logits
    step(0, 6)
    with pytest.raises(RuntimeError):
        step(5, 6, IDS.flip(1))
    close(step(6, 8), wanted[:, 7:8])
    close(step(0, 2), wanted[:, 1:2])
    close(step(2, 3), wanted[:, 2:3])


def test_a_ring_holds_its_window_and_goes_back_one_chunk():
    model = FAMILIES["Gemma 3"].built(max_position_embeddings=4096)
    manager = hub.export(model, capacity=4096, chunk=4, draft="none", prefix_cache=False)
    whole_cache = 2 * 4096 * 16 * 4
    plans = manager.executorch_program.execution_plan
    assert max(sum(plan.non_const_buffer_sizes) for plan in plans) < whole_cache / 10
    step, wanted = stepper(manager), model(IDS).logits
    for start in range(0, 36, 4):
        close(step(start, start + 4), wanted[:, start + 3 : start + 4])
    step(36, 40, IDS.flip(1))
    close(step(35, 37), wanted[:, 36:37])
    with pytest.raises(RuntimeError):
        step(34, 35)


def test_a_call_returns_its_last_logits_and_can_be_taken_back():
    torch.manual_seed(0)
    model = models.llama().eval().requires_grad_(False)
    step = stepper(hub.export(model, capacity=128, logits=5))
    wanted = model(IDS).logits
    close(step(0, 9), wanted[:, 4:9])
    close(step(2, 4), wanted[:, 2:4])
    close(step(4, 5), wanted[:, 4:5])


def test_a_draft_model_changes_no_logits_and_needs_the_same_vocabulary():
    model = models.llama().eval().requires_grad_(False)
    small = copy.deepcopy(model)
    small.lm_head.weight += 0.03 * torch.randn_like(small.lm_head.weight)  # It often agrees.
    step = stepper(hub.export(model, capacity=64, draft=small))
    ids = model.generate(IDS[:, :6], max_length=64, eos_token_id=None)
    ids[0, 30] = 5  # The app samples another token than was drafted.
    wanted = model(ids).logits
    close(step(0, 6, ids), wanted[:, 5:6])
    for at in range(6, 64):
        close(step(at, at + 1, ids), wanted[:, at : at + 1])
    small.resize_token_embeddings(200)
    with pytest.raises(InputError, match="another vocabulary"):
        hub.export(model, capacity=64, draft=small)


@pytest.mark.parametrize(
    ("family", "note"), [("Gemma 3", "keep whole caches"), ("Mamba", "one token in each call")]
)
def test_a_decoder_that_loses_its_ring_or_its_chunks_says_so(family, note, monkeypatch):
    monkeypatch.setattr(forms, "differs", lambda *compared: True)
    model = FAMILIES[family].built(max_position_embeddings=256)
    request = ExportRequest(model, None, None, Sizes(capacity=256, chunk=4), {})
    assert any(note in each for each in export(request, lambda step: None).report.notes)


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 3", "GPT-Neo"])
def test_guarded_state_is_calibrated_in_order(family):
    model = FAMILIES[family].built(initializer_range=0.05)
    step = stepper(hub.export(model, capacity=32, chunk=8, quantize="int8"))
    wanted = model(IDS[:, :8]).logits[:, -1:]
    assert (step(0, 8) - wanted).norm() < 0.1 * wanted.norm()


def test_a_block_of_the_delta_rule_is_stable_when_one_token_repeats():
    model = FAMILIES["Qwen3.5"].built()
    mixer = model.model.layers[0].linear_attn
    mixer.A_log.fill_(-20)  # Nothing decays,
    mixer.in_proj_b.weight.mul_(50)  # and some heads write at full strength.
    ids, cache = torch.full((1, 65), 7), model(torch.tensor([[7]])).cache
    got = recurrence.in_blocks(model, 64)(ids[:, 1:], cache=cache).logits
    close(got, model(ids, use_cache=False).logits[:, 1:])


def test_a_quantized_decoder_that_counts_its_positions_reaches_its_capacity():
    model, pixels = FAMILIES["TrOCR"].built(), torch.randn(1, 3, 32, 32)
    program = Runtime.get().load_program(hub.export(model, capacity=8, quantize="int8").buffer)
    cross = program.load_method("encoder").execute([pixels])
    for at in torch.arange(8).split([7, 1]):
        (got,) = program.load_method("text_decoder").execute([IDS[:, at], at, *cross])
    wanted = model(pixels, IDS[:, :8]).logits[:, -1:]
    assert (got - wanted).norm() < 0.1 * wanted.norm()
