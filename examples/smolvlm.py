"""Captions a picture with SmolVLM-256M's vision encoder as a .pte. Argument: an image file.

The processor pads the sample with empty images, and the model drops those by a boolean
mask. So every size after that depends on the data.
"""

import sys
import warnings
from typing import Any

import torch
import transformers
from executorch.runtime import Runtime
from PIL import Image, ImageDraw

import xnnconfigs

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Vision(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor, pixel_mask: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixels, pixel_mask).pooler_output[0]


def drawing() -> Image.Image:
    picture = Image.new("RGB", (640, 400), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 300, 640, 400), "green")
    draw.ellipse((500, 30, 590, 120), "yellow")
    draw.rectangle((160, 190, 340, 320), "red")
    draw.polygon([(140, 190), (250, 100), (360, 190)], "saddlebrown")
    draw.rectangle((230, 250, 270, 320), "white")
    return picture


def main() -> None:
    warnings.simplefilter("ignore")
    picture = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else drawing()
    processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    content = [
        {"type": "image"},
        {"type": "text", "text": "Describe this picture in one sentence."},
    ]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    # Batched with a sample of three pictures, ours gets two padding images.
    padded = processor.image_processor([[picture], [picture] * 3], return_tensors="pt")
    example = padded.pixel_values[:1].clone(), padded.pixel_attention_mask[:1].clone()

    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(
        strict=["linear", "conv2d", "scaled_dot_product_attention"]
    )
    program = torch.export.export(Vision(model.model).eval(), example)
    loaded = Runtime.get().load_program(
        xnnconfigs.lower(program, partitioner, progress=print).buffer
    )
    features = loaded.load_method("forward").execute(example)[0]
    print(partitioner.report)

    settings = {"max_new_tokens": 30, "do_sample": False}
    embeddings = model.get_input_embeddings()(inputs.input_ids).detach()
    embeddings[inputs.input_ids == model.config.image_token_id] = features
    ours = model.generate(
        inputs_embeds=embeddings, attention_mask=inputs.attention_mask, **settings
    )[0]
    eager = model.generate(**inputs, **settings)[0, inputs.input_ids.shape[1] :]
    for name, tokens in ((".pte", ours), ("eager", eager)):
        print(f"{name:6}{processor.decode(tokens, skip_special_tokens=True)}")
    if not torch.equal(ours, eager):
        raise SystemExit("The captions differ.")


if __name__ == "__main__":
    main()
