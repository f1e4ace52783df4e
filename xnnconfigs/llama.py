"""ExecuTorch's llama exporter, with our partitioner in place of the ones that it hard-codes.

`python -m xnnconfigs.llama` takes the flags of `executorch.examples.models.llama.export_llama`.
"""

from pathlib import Path

from executorch.examples.models.llama import export_llama_lib
from executorch.exir import ExecutorchProgramManager
from executorch.extension.llm.export.config.llm_config import LlmConfig

from xnnconfigs.compat import llama as exporter
from xnnconfigs.core.errors import LoweringError
from xnnconfigs.core.files import write_atomically
from xnnconfigs.pipeline.api import lower
from xnnconfigs.pipeline.partitioner import ExtendedXnnpackPartitioner

__all__ = ["lower_llama"]


def lower_llama(
    config: LlmConfig, partitioner: ExtendedXnnpackPartitioner | None = None
) -> ExecutorchProgramManager:
    """Builds, quantizes and lowers what an LlmConfig describes. Returns the program manager."""
    hub_only = config.base.model_class.value in export_llama_lib.HUGGING_FACE_REPO_IDS
    unsupported = {
        "several methods": config.multimethod.enabled,
        "a statically quantized cache": config.model.static_quantize_kv_cache,
        "separate weight files": config.export.foundation_weights_file
        or config.export.lora_weights_file,
        "a hub model without --checkpoint": hub_only and not config.base.checkpoint,
    }
    for feature, wanted in unsupported.items():
        if wanted:
            raise LoweringError(f"This route does not handle {feature}.")
    exporter.validate(config)
    _, quantizers, _ = export_llama_lib.get_quantizer_and_quant_params(config)
    manager = exporter.build_manager(config)
    if quantizers:
        manager.export().pt2e_quantize(quantizers)
    partitioner = partitioner or ExtendedXnnpackPartitioner()
    return lower(exporter.export_module(manager), partitioner, constant_methods=manager.metadata)


def main() -> None:
    config = LlmConfig.from_args(export_llama_lib.build_args_parser().parse_args())
    name = config.export.output_name or f"xnnconfigs_{config.base.model_class.value}"
    path = Path(config.export.output_dir, name if name.endswith(".pte") else f"{name}.pte")
    write_atomically(path, lower_llama(config).write_to_file)
    print(path)


if __name__ == "__main__":
    main()
