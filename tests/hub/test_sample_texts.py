import pytest

from tests.hub import models
from xnnconfigs import hub
from xnnconfigs.errors import InputError
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.stand_ins import SampleTexts


def test_each_line_of_the_users_text_calibrates_or_checks():
    lines = [f"line {number}" for number in range(10)]
    texts = SampleTexts.of(CalibrationData(["\n\n".join(lines)]), has_tokenizer=True)
    assert texts.source == "your text" and texts.seen and texts.unseen
    assert sorted(texts.seen + texts.unseen) == lines


@pytest.mark.parametrize(
    ("has_tokenizer", "source"), [(True, "built-in sentences"), (False, "random tokens")]
)
def test_the_source_says_what_stands_in(has_tokenizer, source):
    texts = SampleTexts.of(CalibrationData(), has_tokenizer)
    assert texts.source == source and not set(texts.seen) & set(texts.unseen)


@pytest.mark.parametrize("model", [models.t5, models.bert])
def test_text_that_no_tokenizer_reads_is_refused(model):
    with pytest.raises(InputError, match="cannot read your text"):
        hub.export(model(), quantize="int8", calibration=["Some text."], capacity=8)
