"""The private steps of ExecuTorch's llama exporter."""

from executorch.examples.models.llama import export_llama_lib
from executorch.extension.llm.export.builder import LLMEdgeManager
from torch.export import ExportedProgram

validate = export_llama_lib._validate_args
build_manager = export_llama_lib._prepare_for_llama_export


def export_module(manager: LLMEdgeManager) -> ExportedProgram:
    return manager._export(manager.pre_autograd_graph_module)
