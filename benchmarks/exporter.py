"""ExecuTorch's own exporter of language models, as a peer."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

INT4 = ("-qmode", "8da4w", "--group_size", "32")
CUSTOM_SDPA = "--use_sdpa_with_kv_cache"


def config_for(
    path: Path, shape: Mapping[str, object], checkpoint: Path, capacity: int, flags: Sequence[str]
) -> Any:
    """For XNNPACK, with a KV cache and prompts in chunks of 512."""
    from executorch.examples.models.llama import export_llama_lib
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    params = path.with_suffix(".params")
    params.write_text(json.dumps(shape))
    given = ["-p", str(params), "-X", "--xnnpack-extended-ops", "-kv", "-d", "fp32"]
    given += ["--max_seq_length", "512", "--max_context_length", str(capacity)]
    given += ["-c", str(checkpoint), "--output_name", str(path), *flags]
    return LlmConfig.from_args(export_llama_lib.build_args_parser().parse_args(given))


def exported(config: Any) -> Any:
    from executorch.examples.models.llama import export_llama_lib

    return export_llama_lib._export_llama(config).export_program
