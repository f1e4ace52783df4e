"""Static int8: ours, and XNNPACKQuantizer's."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torchvision.models import efficientnet, mobilenetv3, resnet

import xnnconfigs
from tests.helpers import Net, registry
from tests.quantizers import pt2e
from xnnconfigs.runtime import pte
from xnnconfigs.runtime.calls import Call
from xnnconfigs.testing.comparing import chosen_cpus, results_on


def conv(inputs=16, outputs=16, kernel=3, **settings):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **settings)


def between(function, channels=16):
    return Net(lambda m, x: m.b(function(m.a(x))), a=conv(), b=conv(channels))


def neck(x):
    kept, passed = F.silu(x).chunk(2, 1)
    coarse = F.interpolate(F.max_pool2d(passed, 2), scale_factor=2, mode="bilinear")
    return torch.cat([kept, F.gelu(kept + passed), F.pad(coarse[:, :, 1:], (0, 0, 1, 0))], 1)


def hard_block():
    config = mobilenetv3.InvertedResidualConfig(16, 5, 64, 16, True, "HS", 1, 1, 1)
    return mobilenetv3.InvertedResidual(config, nn.BatchNorm2d)


MODELS = {
    "residual": lambda: nn.Sequential(resnet.BasicBlock(16, 16), resnet.BasicBlock(16, 16)),
    "squeeze and excite": lambda: efficientnet.MBConv(
        efficientnet.MBConvConfig(4, 3, 1, 16, 16, 1), 0.0, nn.BatchNorm2d
    ),
    "hardswish": hard_block,
    "neck": lambda: between(neck, 24),
    "transposed": lambda: nn.Sequential(
        conv(groups=2), nn.ReLU6(), nn.ConvTranspose2d(16, 8, 2, 2)
    ),
}


def lowered(model, example, **options):
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    buffer = xnnconfigs.lower(torch.export.export(model, (example,)), partitioner).buffer
    return buffer, partitioner.report


def static(model, **options):
    calls = [(randn(1, 16, 16, 16),) for _ in range(12)]
    return lowered(model.eval(), *calls[0], quantize="int8", calibration=calls, **options)


def outputs(buffer, x):
    return [results_on(cpu, buffer, [Call([x])])[0].outputs[0] for cpu in chosen_cpus(None)]


def nodes_by_dtype(buffer):
    """Each node's kind, and whether its result has 8 bits."""
    (delegate,) = pte.delegates(buffer)
    values = [value["xvalue_union"] for value in delegate.graph["xvalues"]]
    return Counter(
        (pte.kind_of(node), "quant_params" in values[node["xnode_union"].get("output_id", 0)])
        for node in delegate.graph["xnodes"]
    )


@pytest.mark.parametrize("name", MODELS)
def test_convolutions_and_what_lies_between_them_run_in_8_bits(name):
    model, x = MODELS[name](), randn(1, 16, 16, 16)
    buffer, report = static(model)
    for got in outputs(buffer, x):
        assert (got - model(x)).norm() < 0.06 * got.norm()
    nodes = nodes_by_dtype(buffer)
    heavy = ("DepthwiseConv2d", "ConvTranspose2d", "MaxPooling2d", "StaticResizeBilinear2D")
    assert not any(nodes[kind, False] for kind in (*heavy, "Concatenate3", "GlobalAvgPooling2d"))
    assert nodes["Conv2d", True] and nodes["StaticTranspose", True] <= 2 and "static" in str(report)


def test_a_plugin_s_op_works_between_8_bit_neighbours():
    tan = xnnconfigs.lowering(torch.ops.aten.tan.default, name="tan")(
        lambda b, x: b.sin(x) / b.cos(x)
    )
    model, x = between(lambda x: (x / 4).tan()), randn(1, 16, 16, 16)
    buffer, _ = static(model, registry=registry(tan))
    assert nodes_by_dtype(buffer)["Conv2d", True] == 2
    assert (outputs(buffer, x)[0] - model(x)).norm() < 0.05 * model(x).norm()


def test_a_head_with_boxes_beside_scores_is_left_wider():
    model, x = (
        nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU(), conv(16, 32)),
        randn(1, 16, 16, 16),
    )
    model[-1].weight.data[:4] *= 500
    buffer, report = static(model)
    scores = outputs(buffer, x)[0][:, 4:]
    assert (scores - model(x)[:, 4:]).norm() < 0.06 * scores.norm()
    assert "kept in float: 4" in str(report) and "2 static" in str(report)


def test_a_depthwise_convolution_with_outliers_is_left_wider():
    model, x = nn.Sequential(conv(), conv(groups=16), conv(), conv()), randn(1, 16, 16, 16)
    model[1].weight.data[0] *= 300
    model[2].weight.data[:, 0] /= 300
    buffer, report = static(model)
    assert (outputs(buffer, x)[0] - model(x)).norm() < 0.1 * model(x).norm()
    assert "static int8 would cost too much accuracy" in str(report)


@pytest.mark.parametrize("name", ["squeeze and excite", "neck"])
def test_a_model_from_xnnpack_quantizer_keeps_its_scales_and_stays_channels_last(name):
    x = randn(1, 16, 16, 16)
    model = pt2e(MODELS[name](), (x,))
    buffer, report = lowered(model, x)
    for got in outputs(buffer, x):
        assert (got - model(x)).norm() < 0.03 * got.norm()
    nodes = nodes_by_dtype(buffer)
    assert nodes["StaticTranspose", True] + nodes["StaticTranspose", False] == 2
    assert not nodes["Conv2d", False] and not report.leftovers
