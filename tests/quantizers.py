import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e import allow_exported_model_train_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def pt2e(model, example, **settings):
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, **settings)
    module = torch.export.export(model.eval(), example).module()
    observed = prepare_pt2e(module, xnnpack.XNNPACKQuantizer().set_global(config))
    observed(*example)
    return allow_exported_model_train_eval(convert_pt2e(observed))


def eight_by_four(model, **settings):
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32), **settings))
    return model
