import torch
from torch import nn, randn
from torchao.quantization import MappingType

import xnnconfigs
from tests.helpers import runner
from tests.quantizers import eight_by_four
from xnnconfigs.configs import quantized
from xnnconfigs.testing import tests_for

test_cases = tests_for(quantized.quantized_linear, quantized.quantized_product)


def test_asymmetric_weights_keep_their_offsets():
    model, x = nn.Sequential(nn.Linear(64, 8)), randn(3, 64)
    model[0].weight.data += 1
    eight_by_four(model, weight_mapping_type=MappingType.ASYMMETRIC)
    got = runner(xnnconfigs.lower(torch.export.export(model, (x,))).buffer)(x)[0]
    assert (got - model(x)).abs().max() < 0.03 * model(x).abs().max()
