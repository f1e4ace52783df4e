"""Weights in a .ptd, and the user's own backend settings."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.runtime import Runtime
from torch import nn, randn

import xnnconfigs
from tests.configs.kv_cache.test_update import cached
from tests.helpers import Net, export, kernels
from xnnconfigs.tools.cli import app


def loaded(pte, ptd):
    program = Runtime.get().load_program(pte, data_path=ptd)
    return lambda *inputs, name="forward": program.load_method(name).execute(list(inputs))


@pytest.mark.parametrize(("flags", "tolerance"), [([], 1e-4), (["--quantize", "int8"], 5e-2)])
def test_the_command_line_writes_weights_apart_and_adds_methods(tmp_path, flags, tolerance):
    net = nn.Sequential(nn.Embedding(512, 128), nn.LayerNorm(128), nn.Linear(128, 256)).eval()
    ids, pt2, pte, ptd = (
        torch.tensor([[1, 7]]),
        *(tmp_path / n for n in ("m.pt2", "m.pte", "w ü.bin")),
    )
    torch.export.save(torch.export.export(net, (ids,)), pt2)
    with pytest.raises(SystemExit, match="0"):
        app(["lower", str(pt2), "--weights", str(ptd), "--constant", "get_eos_ids=[2, 3]", *flags])
    assert pte.stat().st_size < 10_000
    run = loaded(pte, ptd)
    torch.testing.assert_close(run(ids)[0], net(ids), rtol=0, atol=tolerance)
    assert run(name="get_eos_ids") == [2, 3]


def test_an_adapter_loads_the_base_models_weights(tmp_path):
    parts = {"norm": nn.LayerNorm(64), "a": nn.Linear(64, 64), "w": randn(64, 64) / 8}
    lora = {"lora_a": nn.Linear(64, 2, bias=False), "lora_b": nn.Linear(2, 64, bias=False)}

    def base(m, x):
        return m.a(m.norm(x)) * 0.5 @ m.w.t()

    def adapted(m, x):
        h = m.norm(x)
        return (m.a(h) + m.lora_b(m.lora_a(h))) * 0.5 @ m.w.t()

    x = randn(3, 64)
    nn.init.normal_(parts["norm"].weight)
    for name, net in (("base", Net(base, **parts)), ("adapted", Net(adapted, **parts, **lora))):
        module = export(net, x).module()
        delegate_external_constants_pass_unlifted(
            module, lambda n: None if "lora" in n.name else "base"
        )
        manager = xnnconfigs.lower(torch.export.export(module, (x,)))
        manager.save(str(pte := tmp_path / f"{name}.pte"))
        if name == "base":
            manager.write_tensor_data_to_file(tmp_path)
        assert pte.stat().st_size < 64 * 64 * 4
        torch.testing.assert_close(loaded(pte, tmp_path / "base.ptd")(x)[0], net(x))


def test_our_settings_are_merged_into_the_users():
    case = cached()
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    manager = xnnconfigs.lower(export(case.model, *case.inputs), backend_config=config)
    plan = manager.executorch_program.execution_plan[0]
    assert plan.values[plan.inputs[0]].val.allocation_info is None
    assert "aten::empty" in kernels(manager.buffer)
    assert type(config.memory_planning_pass) is MemoryPlanningPass
