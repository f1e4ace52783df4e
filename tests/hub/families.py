"""A tiny config for each family that is tested. docs/hub.md lists them."""

from dataclasses import dataclass

import torch
import transformers

IDS = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BODY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
BODY |= {"num_hidden_layers": 1, "initializer_range": 0.2}
TEXT = IDS | BODY | {"max_position_embeddings": 64}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
HYBRID = GROUPED | {"num_hidden_layers": 2}
VISION = BODY | {"image_size": 32, "patch_size": 8}
BART = IDS | {"d_model": 32, "max_position_embeddings": 64}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
GEMMA = GROUPED | {"sliding_window": 8, "layer_types": ["sliding_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
NEO = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "initializer_range": 0.2}
SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Family:
    kind: str
    model_class: str
    config: dict
    in_ci: bool = True
    """One of each kind is. XNNCONFIGS_FAMILIES=all runs the others too."""

    def built(self, **changes):
        torch.manual_seed(0)
        kind = getattr(transformers, self.model_class)
        return kind(kind.config_class(**self.config | changes)).eval().requires_grad_(False)


ATTENTION, RECURRENT = "decoders with attention", "decoders with recurrent state"
FAMILIES = {
    "OPT": Family(ATTENTION, "OPTForCausalLM", TEXT | {"ffn_dim": 48}),
    "Llama": Family(ATTENTION, "LlamaForCausalLM", GROUPED, False),
    "Qwen3": Family(ATTENTION, "Qwen3ForCausalLM", GROUPED, False),
    "Qwen3-MoE": Family(ATTENTION, "Qwen3MoeForCausalLM", GROUPED | SPARSE, False),
    "Mistral": Family(ATTENTION, "MistralForCausalLM", GROUPED | {"sliding_window": 8}, False),
    "Gemma 3": Family(ATTENTION, "Gemma3ForCausalLM", GEMMA, False),
    "Phi": Family(ATTENTION, "PhiForCausalLM", TEXT, False),
    "GPT-NeoX": Family(ATTENTION, "GPTNeoXForCausalLM", TEXT, False),
    "GPT-Neo": Family(
        ATTENTION,
        "GPTNeoForCausalLM",
        IDS | NEO | {"attention_types": [[["local"], 1]], "window_size": 8},
    ),
    "MPT": Family(ATTENTION, "MptForCausalLM", IDS | {"d_model": 32, "n_layers": 1}, False),
    "XGLM": Family(ATTENTION, "XGLMForCausalLM", IDS | {"d_model": 32, "num_layers": 1}, False),
    "LFM2": Family(
        RECURRENT, "Lfm2ForCausalLM", HYBRID | {"layer_types": ["conv", "full_attention"]}
    ),
    "Qwen3.5": Family(
        RECURRENT,
        "Qwen3_5ForCausalLM",
        HYBRID | DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "Mamba": Family(
        RECURRENT, "MambaForCausalLM", IDS | {"hidden_size": 32, "num_hidden_layers": 1}
    ),
    "Granite 4 (Mamba 2)": Family(
        RECURRENT,
        "GraniteMoeHybridForCausalLM",
        HYBRID | MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
        False,
    ),
    "Bamba": Family(RECURRENT, "BambaForCausalLM", HYBRID | MAMBA | {"attn_layer_indices": [1]}),
    "BART's classifier": Family("text encoders", "BartForSequenceClassification", BART),
    "RoBERTa": Family("text encoders", "RobertaForMaskedLM", TEXT | {"pad_token_id": 1}),
    "MPNet": Family("text encoders", "MPNetModel", TEXT, False),
    "T5's encoder": Family(
        "text encoders", "T5EncoderModel", IDS | {"d_model": 32, "d_ff": 48, "num_layers": 1}
    ),
    "wav2vec 2.0": Family(
        "CTC speech",
        "Wav2Vec2ForCTC",
        IDS | BODY | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
    ),
    "CLIP": Family("two towers", "CLIPModel", {"text_config": TEXT, "vision_config": VISION}),
    "YOLOS": Family(
        "detection, segmentation and depth",
        "YolosForObjectDetection",
        VISION | {"image_size": [32, 32], "num_detection_tokens": 4},
    ),
    "Gemma 3 with images": Family(
        "image-text decoders",
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}
        | {"image_token_index": 299},
    ),
}
