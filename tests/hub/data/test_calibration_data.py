import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from xnnconfigs.errors import InputError, LoweringWarning
from xnnconfigs.hub.data.calibration_data import CalibrationData, passages

TONE = (0.5 * np.sin(np.arange(800) / 5)).astype(np.float32)


@pytest.mark.parametrize(
    "array",
    [
        *(TONE, TONE[None], TONE[:, None], np.stack([TONE, TONE]), np.stack([TONE, TONE], 1)),
        *((TONE * 2**15).astype(np.int16), (TONE * 128 + 128).round().astype(np.uint8)),
    ],
)
def test_sound_is_read_in_any_layout_and_dtype(array):
    (sound,) = CalibrationData.of([array]).sounds
    np.testing.assert_allclose(sound.at(16000), TONE, atol=5e-3)


def test_strings_that_are_paths_are_read_and_sentences_are_not(tmp_path):
    soundfile.write(tmp_path / "my tone.wav", TONE, 8000)
    (sound,) = CalibrationData.of([str(tmp_path / "my tone.wav")]).sounds
    assert len(sound.at(16000)) == 1600
    with pytest.raises(InputError, match="cannot read"):
        CalibrationData.of([str(tmp_path / "my tone.wav"), str(tmp_path / "lost.wav")])
    sentences = ["Open the file notes.txt", ".", "x" * 5000]
    assert CalibrationData.of(sentences).texts == sentences


def test_a_picture_is_turned_upright_and_16_bits_are_scaled(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    with Image.open(tmp_path / "turned.jpg") as opened:
        turned, deep = CalibrationData.of([opened, tmp_path / "deep.png"]).pictures
    assert turned.size == (4, 8) and deep.getpixel((0, 0)) == (100, 100, 100)


def test_json_lines_give_their_text(tmp_path):
    records = [{"id": "7", "text": "one"}, {"messages": [{"role": "user", "content": "two"}]}, "é"]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)) + "\n")
    assert passages(CalibrationData.of(path).texts) == ["one", "two", "é"]
    path.write_text("{}\n{")
    with pytest.raises(InputError, match="line 2"):
        CalibrationData.of(path)


def test_skipped_files_are_counted_and_named(tmp_path):
    for name in ("a.txt", "b.m4a", ".hidden"):
        (tmp_path / name).write_text("words")
    with pytest.warns(LoweringWarning, match=r"Skipped 1 of 2 files .*b\.m4a.*\.flac"):
        assert CalibrationData.of(tmp_path).texts == ["words"]
