from types import SimpleNamespace

import pytest

from xnnconfigs.hub.processors import feature_extractor_of, image_processor_of, tokenizer_of

PARTS = {
    "tokenizer": SimpleNamespace(convert_ids_to_tokens=str, model_input_names=["input_ids"]),
    "image_processor": SimpleNamespace(model_input_names=["pixel_values"]),
    "feature_extractor": SimpleNamespace(sampling_rate=16000, model_input_names=["input_values"]),
}


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "find"),
    [
        ("tokenizer", tokenizer_of),
        ("image_processor", image_processor_of),
        ("feature_extractor", feature_extractor_of),
    ],
)
def test_a_part_is_found_alone_or_among_others(name, find):
    others = {key: part for key, part in PARTS.items() if key != name}
    assert find(PARTS[name]) is PARTS[name]
    assert find(SimpleNamespace(**PARTS)) is PARTS[name]
    for lacking in (None, SimpleNamespace(**others), *others.values()):
        assert find(lacking) is None
