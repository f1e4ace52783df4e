import pytest
import torch
from executorch.extension.pybindings.portable_lib import _load_for_executorch

from tests.hub import models
from xnnconfigs import hub
from xnnconfigs.hub.decoders import transposed_keys

NEW = {"transpose_keys", "transposed_decoder"}


def test_only_keys_are_transposed_and_steps_share_them():
    cross = torch.randn(4, 1, 2, 5, 3).unbind()
    steps, ids = transposed_keys.Steps(), torch.tensor([[1]])
    first, second = (steps.inputs([ids, torch.tensor([at]), *cross]) for at in (0, 1))
    assert first[2] is second[2] and all(x.is_contiguous() for x in first)
    assert torch.equal(first[4], cross[2].mT) and torch.equal(first[5], cross[3])
    assert all(map(torch.equal, transposed_keys.viewed(first[2:]), cross))


def exported(keys, folder, **options):
    torch.manual_seed(0)
    model = models.whisper(max_source_positions=keys).eval().requires_grad_(False)
    manager = hub.export(model, folder / "a.pte", capacity=448, one_file=True, **options)
    return model, manager, _load_for_executorch(str(folder / "a.pte"))


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 5e-2)])
def test_both_decoders_give_the_models_logits(tmp_path, quantize, tolerance):
    model, manager, module = exported(512, tmp_path, quantize=quantize)
    source, ids = torch.randn(1, 8, 1024), torch.tensor([[1, 7, 9, 4]])
    wanted = model(source, decoder_input_ids=ids).logits[0]
    cross = [x.clone() for x in module.run_method("encoder", [source])]
    turned = [module.run_method("transpose_keys", cross[:1])[0].clone(), cross[1]]
    assert [x.shape for x in cross] == [(1, 2, 512, 16)] * 2
    assert torch.equal(turned[0], cross[0].mT)
    for name, given in {"text_decoder": cross, "transposed_decoder": turned}.items():
        for start, end in (0, 3), (3, 4):
            step = [ids[:, start:end].clone(), torch.arange(start, end), *given]
            got = module.run_method(name, step)[0].flatten()
            assert (got - wanted[end - 1]).norm() < tolerance * wanted[end - 1].norm()
    for plan in manager.executorch_program.execution_plan:
        assert not [op.name for op in plan.operators if "mm" in op.name or "permute" in op.name]


@pytest.mark.slow
def test_few_keys_get_one_decoder(tmp_path):
    assert not NEW & set(exported(511, tmp_path)[2].method_names())


@pytest.mark.slow
def test_samples_for_the_first_decoder_serve_both(tmp_path):
    cross = torch.randn(2, 1, 2, 512, 16).unbind()
    steps = [(torch.randint(3, 99, (1, 8)), torch.arange(8), *cross) for _ in range(6)]
    calibration = {"encoder": [(torch.randn(1, 8, 1024),)] * 2, "text_decoder": steps}
    module = exported(512, tmp_path, quantize="int4", calibration=calibration, max_loss=9)[2]
    first = module.run_method("text_decoder", steps[0])[0].clone()
    second = module.run_method("transposed_decoder", transposed_keys.Steps().inputs(steps[0]))[0]
    assert (first - second).norm() < 1e-2 * first.norm()
