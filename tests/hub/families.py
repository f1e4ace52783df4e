"""A tiny config for each family that is tested. docs/hub.md lists them."""

import copy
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
BY_LAYER = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
BY_LAYER |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3N = {
    "text_config": GEMMA
    | BY_LAYER
    | {"vocab_size_per_layer_input": 280, "laurel_rank": 8, "altup_num_inputs": 2}
    | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
    "vision_config": {"architecture": "test_convnext", "hidden_size": 64}
    | {"vocab_size": 10, "vocab_offset": 280},
    "audio_config": {"hidden_size": 32, "input_feat_size": 16, "conf_num_hidden_layers": 1}
    | {"conf_num_attention_heads": 2, "sscp_conv_channel_size": (8, 4)}
    | {"vocab_size": 10, "vocab_offset": 290},
    "vision_soft_tokens_per_image": 4,
    "image_token_id": 281,
}
GEMMA_4 = {
    "text_config": GEMMA | BY_LAYER | {"use_bidirectional_attention": "vision"},
    "vision_config": BODY
    | {"patch_size": 8, "pooling_kernel_size": 2, "position_embedding_size": 16}
    | {"num_key_value_heads": 2, "head_dim": 16},
    "image_token_id": 299,
}
LFM2_VL = {
    "text_config": HYBRID | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "vision_config": BODY | {"patch_size": 8, "num_patches": 16, "vision_use_head": False},
    "image_token_id": 299,
    "projector_hidden_size": 48,
}
VIT = VISION | {"model_type": "vit"}
DONUT = {"model_type": "donut-swin", "image_size": [32, 48], "embed_dim": 16, "depths": [2, 1]}
DONUT |= {"num_heads": [2, 2], "window_size": 4}
TROCR = IDS | {"model_type": "trocr", "d_model": 48, "decoder_layers": 1, "init_std": 0.2}
TROCR |= {"decoder_attention_heads": 2, "decoder_ffn_dim": 48}
MBART = BART | {"model_type": "mbart", "init_std": 0.2}
MASK_DECODER = {"hidden_size": 32, "mlp_dim": 48, "num_attention_heads": 2}
MASK_DECODER |= {"iou_head_hidden_dim": 16}
SAM = {
    "vision_config": VISION
    | {"output_channels": 32, "window_size": 3, "num_pos_feats": 16, "mlp_dim": 48}
    | {"num_hidden_layers": 2, "global_attn_indexes": [1]},
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 32, "patch_size": 8},
    "mask_decoder_config": MASK_DECODER,
    "initializer_range": 0.2,
}
SAM_HQ = SAM | {"mask_decoder_config": MASK_DECODER | {"vit_dim": 32}}
HIERA = {"model_type": "sam2_hiera_det_model", "hidden_size": 8, "image_size": [128, 128]}
HIERA |= {"blocks_per_stage": [1, 1, 2, 1], "embed_dim_per_stage": [8, 16, 32, 64]}
HIERA |= {"global_attention_blocks": [3], "num_attention_heads_per_stage": [1, 1, 2, 2]}
SAM_2 = SAM | {
    "vision_config": {"backbone_config": HIERA, "backbone_channel_list": [64, 32, 16, 8]}
    | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]], "fpn_hidden_size": 32},
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 128},
}
SWIN2SR = {"image_size": 16, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
POSE = {
    "backbone_config": BODY
    | {"model_type": "vitpose_backbone", "image_size": [64, 48], "out_indices": [1]}
    | {"num_experts": 2, "part_features": 8},
    "num_labels": 17,
    "initializer_range": 0.2,
}
VITS = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 8}
VITS |= {"upsample_initial_channel": 16, "upsample_rates": [4], "upsample_kernel_sizes": [8]}
VITS |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]], "sampling_rate": 2000}
VITS |= {"prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 1}
VITS |= {"duration_predictor_num_flows": 2, "depth_separable_num_layers": 1}
VITS |= {"num_speakers": 3, "speaker_embedding_size": 4}


def reader(encoder, decoder):
    decoder = decoder | {"is_decoder": True, "add_cross_attention": True}
    return {"encoder": encoder, "decoder": decoder, "decoder_start_token_id": 1, "pad_token_id": 0}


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
        return (
            kind(kind.config_class(**copy.deepcopy(self.config | changes)))
            .eval()
            .requires_grad_(False)
        )


PICTURES, READERS = "image-text decoders", "text from pictures"
ATTENTION, RECURRENT = "decoders with attention", "decoders with recurrent state"
FAMILIES = {
    "OPT": Family(ATTENTION, "OPTForCausalLM", TEXT | {"ffn_dim": 48}),
    "Llama": Family(ATTENTION, "LlamaForCausalLM", GROUPED),
    "Qwen3": Family(ATTENTION, "Qwen3ForCausalLM", GROUPED),
    "Qwen3-MoE": Family(ATTENTION, "Qwen3MoeForCausalLM", GROUPED | SPARSE, False),
    "Mistral": Family(ATTENTION, "MistralForCausalLM", GROUPED | {"sliding_window": 8}),
    "Gemma 3": Family(ATTENTION, "Gemma3ForCausalLM", GEMMA),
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
    "Bamba": Family(
        RECURRENT, "BambaForCausalLM", HYBRID | MAMBA | {"attn_layer_indices": [1]}, False
    ),
    "Jamba": Family(
        RECURRENT,
        "JambaForCausalLM",
        HYBRID | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
        False,
    ),
    "Zamba2": Family(
        RECURRENT,
        "Zamba2ForCausalLM",
        TEXT
        | {"num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4}
        | {"mamba_d_state": 8, "chunk_size": 8, "time_step_min": 0.05},
    ),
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
        PICTURES,
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}
        | {"image_token_index": 299},
    ),
    "Gemma 3n": Family(PICTURES, "Gemma3nForConditionalGeneration", GEMMA_3N, False),
    "Gemma 4": Family(PICTURES, "Gemma4ForConditionalGeneration", GEMMA_4),
    "LFM2-VL": Family(PICTURES, "Lfm2VlForConditionalGeneration", LFM2_VL),
    "TrOCR": Family(READERS, "VisionEncoderDecoderModel", reader(VIT, TROCR)),
    "Donut": Family(READERS, "VisionEncoderDecoderModel", reader(DONUT, MBART), False),
    "SAM": Family("masks", "SamModel", SAM),
    "SAM-HQ": Family("masks", "SamHQModel", SAM_HQ, False),
    "SAM 2": Family("masks", "Sam2Model", SAM_2, False),
    "Swin2SR": Family("image to image", "Swin2SRForImageSuperResolution", SWIN2SR),
    "ViTPose": Family("keypoints", "VitPoseForPoseEstimation", POSE),
    "VITS": Family("speech from text", "VitsModel", VITS),
}
