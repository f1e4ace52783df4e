"""Text, pictures and sound for a quantized file that gets none from its user."""

from dataclasses import replace
from importlib import resources

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData, passages
from xnnconfigs.hub.data.media import Sound

_PICTURES = 4


def texts() -> list[str]:
    return passages([resources.files(__package__).joinpath("passages.txt").read_text("utf-8")])


def pictures() -> list[Image.Image]:
    """Shaded patches of all sizes that cover each other, which have a photograph's statistics."""
    generator, pictures = np.random.default_rng(0), []
    for _ in range(_PICTURES):
        pixels = np.full((256, 256, 3), 128.0)
        for side in (256 * np.arange(1, 600) ** -0.5).astype(int):
            top, left = generator.integers(0, 257 - side, 2)
            colour = generator.uniform(20, 220) + generator.normal(0, 25, 3)
            shade = np.linspace(-12, 12, side)[:, None, None]
            pixels[top : top + side, left : left + side] = colour + shade
        pictures.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    return pictures


def printed_lines() -> list[Image.Image]:
    """For a model that reads, and would be unsure of anything else."""
    found, font = [], ImageFont.load_default(32)
    for line in (" ".join(text.split()[:5]) for text in texts()[:_PICTURES]):
        found.append(Image.new("RGB", (round(font.getlength(line)) + 16, 56), "white"))
        ImageDraw.Draw(found[-1]).text((8, 8), line, "black", font)
    return found


def sounds() -> list[Sound]:
    """Two seconds of a gliding voice-like buzz, in syllables, over a little noise."""
    generator, rate, sounds = np.random.default_rng(0), 16000, []
    time = np.arange(2 * rate) / rate
    for pitch in (120, 210):
        phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.2 * np.sin(5 * time))) / rate
        buzz = sum(np.sin(n * phase) * (1 + np.sin(n + 9 * time)) / n for n in range(1, 25))
        samples = 0.1 * buzz * np.sin(11 * time) ** 2 + generator.normal(0, 0.003, len(time))
        sounds.append(Sound(samples.astype(np.float32), rate))
    return sounds


def sentences(data: CalibrationData, has_tokenizer: bool) -> Split[str]:
    """Returns the user's lines, or else ours. Without a tokenizer, random tokens stand for them."""
    data.require_tokenizer(has_tokenizer)
    if data.texts:
        return data.split("texts")
    source = "built-in sentences" if has_tokenizer else "random tokens"
    return replace(Split.of(texts()), source=source, is_synthetic=not has_tokenizer)
