"""Each family's file beside eager transformers, on other inputs than the export's check."""

import os

import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from transformers.models.gemma4 import image_processing_gemma4
from transformers.models.lfm2_vl import image_processing_lfm2_vl

from tests.hub.families import FAMILIES, GROUPED, TEXT, VISION, Family
from xnnconfigs import hub
from xnnconfigs.errors import InputError

pytestmark = pytest.mark.slow
CAPACITY = 32


def methods_of(model, path, **options):
    manager = hub.export(model, path, **options)
    assert any(plan.delegates for plan in manager.executorch_program.execution_plan)
    program = Runtime.get().load_program(path)
    return lambda name, *inputs: program.load_method(name).execute([x.contiguous() for x in inputs])


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3 * float(wanted.abs().max()))


def check_decoder(model, run):
    (chunk,) = run("get_max_seq_len")
    assert chunk == 5
    for length in (CAPACITY, 5):  # The second text starts over the state of the first.
        ids = torch.randint(3, 300, (1, length))
        wanted = model(ids, use_cache=False).logits
        for at in torch.arange(length).split(3):
            close(run("forward", ids[:, at], at)[0], wanted[:, at[-1:]])


def check_text(model, run):
    (length,) = run("get_max_seq_len")
    ids = F.pad(torch.randint(3, 300, (2, length - 1)), (0, 1), value=2)
    close(run("forward", ids, torch.ones_like(ids))[0], model(ids)[0])


def check_speech(model, run):
    for length in (4000, 23456):
        sound = torch.randn(1, length)
        close(run("forward", sound)[0], model(sound).logits)


def check_towers(model, run):
    ids, pixels = F.pad(torch.randint(3, 300, (2, 9)), (0, 1), value=2), torch.randn(3, 3, 32, 32)
    wanted = model(ids, pixels)
    close(run("text_encoder", ids, torch.ones_like(ids))[0], wanted.text_embeds)
    close(run("vision_encoder", pixels)[0], wanted.image_embeds)


def check_detector(model, run):
    pixels = torch.randn(2, 3, 32, 32)
    close(run("forward", pixels)[1], model(pixels).pred_boxes)


def check_image_text(model, run):
    marker, side = model.config.image_token_id, image_side(model)
    ids, pixels = torch.tensor([[5, 6, *[marker] * 4, 7]]), torch.randn(1, 3, side, side)
    wanted = model(ids, **as_processed(model, ids, pixels)).logits
    parts = [
        run("token_embedding", ids[:, :2])[0].clone(),
        run("vision_encoder", pixels)[0].clone(),
    ]
    parts += run("token_embedding", ids[:, 6:])
    for part, at in zip(parts, torch.arange(7).split([2, 4, 1]), strict=True):
        close(run("text_decoder", part, at)[0], wanted[:, at[-1:]])


def image_side(model):
    return 64 if model.config.model_type == "gemma3n" else 32


def as_processed(model, ids, pixels):
    """With transformers' own way to cut patches."""
    kind, types = model.config.model_type, (ids == model.config.image_token_id).long()
    if kind == "lfm2_vl":
        return {
            "pixel_values": image_processing_lfm2_vl.convert_image_to_patches(pixels, 8),
            "spatial_shapes": torch.tensor([[4, 4]]),
            "pixel_attention_mask": torch.ones(1, 16, dtype=torch.long),
        }
    if kind == "gemma4":
        places = torch.stack(torch.meshgrid([torch.arange(4)] * 2, indexing="xy"), -1)
        return {
            "pixel_values": image_processing_gemma4.convert_image_to_patches(pixels[0], 8)[None],
            "image_position_ids": places.view(1, 16, 2),
            "mm_token_type_ids": types,
        }
    return {"pixel_values": pixels, "token_type_ids": types}


def check_reader(model, run):
    size = model.config.encoder.image_size
    pixels = torch.randn(1, 3, *([size] * 2 if isinstance(size, int) else size))
    ids = torch.randint(3, 300, (1, 9))
    wanted, cross = model(pixels, ids).logits, run("encoder", pixels)
    for at in torch.arange(9).split([3, 1, 5]):
        close(run("text_decoder", ids[:, at], at, *cross)[0], wanted[:, at[-1:]])


def check_masks(model, run):
    (side,) = run("get_image_height")
    pixels = torch.randn(1, 3, side, side)
    (features,) = run("vision_encoder", pixels)
    features = features.clone()
    for count in (1, 4):
        points, labels = torch.rand(1, 1, count, 2) * side, torch.randint(2, (1, 1, count))
        wanted = model(pixels, points, labels)
        scores, masks = run("mask_decoder", features, points, labels)
        close(scores, wanted.iou_scores)
        close(masks, wanted.pred_masks)


CHECKS = {
    "decoders with attention": check_decoder,
    "decoders with recurrent state": check_decoder,
    "text encoders": check_text,
    "CTC speech": check_speech,
    "two towers": check_towers,
    "detection, segmentation and depth": check_detector,
    "image-text decoders": check_image_text,
    "text from pictures": check_reader,
    "masks": check_masks,
}
# test_usage.py runs the printed code of the other kinds, and of one reader and one mask model.
IN_USAGE = ("TrOCR", "SAM", "Swin2SR", "ViTPose", "VITS")
NAMES = [n for n, f in FAMILIES.items() if f.in_ci or os.environ.get("XNNCONFIGS_FAMILIES")]
NAMES = [name for name in NAMES if name not in IN_USAGE]


@pytest.mark.parametrize("name", NAMES)
def test_a_family_agrees_with_eager(name, tmp_path):
    family, model = FAMILIES[name], FAMILIES[name].built()
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    options = {"capacity": CAPACITY} if "decoders" in family.kind else {}
    options |= {"chunk": 5} if "decoders" in family.kind else {}
    options |= {"image_size": image_side(model)} if family.kind == "image-text decoders" else {}
    options |= {"batch": 3} if family.kind in ("text encoders", "two towers") else {}
    CHECKS[family.kind](model, methods_of(model, tmp_path / "a.pte", **options))


def test_token_classification_takes_token_types(tmp_path):
    model = Family("", "BertForTokenClassification", TEXT).built()
    ids, types = torch.randint(300, (1, 9)), (torch.arange(9) > 4).long()[None]
    got = methods_of(model, tmp_path / "a.pte")("forward_pair", ids, torch.ones_like(ids), types)
    close(got[0], model(ids, token_type_ids=types).logits)


def test_a_cross_encoder_without_a_tokenizer_takes_token_types(tmp_path):
    model = Family("", "BertForSequenceClassification", TEXT).built(num_labels=1)
    ids, types = torch.randint(300, (1, 9)), (torch.arange(9) > 4).long()[None]
    got = methods_of(model, tmp_path / "a.pte")("forward", ids, torch.ones_like(ids), types)
    close(got[0], model(ids, token_type_ids=types).logits)


def test_a_depth_model_takes_its_size_from_its_backbone(tmp_path):
    backbone = VISION | {"model_type": "dinov2", "num_hidden_layers": 2, "out_indices": [1, 2]}
    config = {"backbone_config": backbone | {"reshape_hidden_states": False}, "patch_size": 8}
    config |= {"reassemble_hidden_size": 32, "reassemble_factors": [2, 1], "initializer_range": 0.2}
    config |= {"neck_hidden_sizes": [8, 16], "fusion_hidden_size": 16, "head_hidden_size": 8}
    model = Family("", "DepthAnythingForDepthEstimation", config).built()
    pixels = torch.randn(2, 3, 32, 32)
    wanted = model(pixels).predicted_depth
    assert wanted.std() > 0
    close(methods_of(model, tmp_path / "a.pte")("forward", pixels)[0], wanted)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
REFUSED = {
    "--capacity 16 or less": Family(
        "",
        "Phi3ForCausalLM",
        GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "does not mask it": Family(
        "", "MoshiForCausalLM", GROUPED | {"ffn_dim": 64, "sliding_window": 8}
    ),
    "attends both ways.*--task text-generation": Family(
        "",
        "PaliGemmaForConditionalGeneration",
        {"text_config": GROUPED, "vision_config": VISION, "image_token_index": 299}
        | {"projection_dim": 32, "hidden_size": 32, "vocab_size": 300},
    ),
    "also takes pixel_values": Family("", "ViltModel", TEXT | VISION),
    "attention": Family("", "BigBirdModel", TEXT | {"block_size": 2, "num_random_blocks": 1}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_be_wrong_is_refused_with_its_reason(reason):
    with pytest.raises(InputError, match=reason):
        hub.export(REFUSED[reason].built(), capacity=CAPACITY)
