import pytest

from tests.hub import models
from xnnconfigs import hub
from xnnconfigs.errors import InputError
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData


def test_each_line_of_the_users_text_calibrates_or_checks():
    lines = [f"line {number}" for number in range(10)]
    texts = stand_ins.sentences(CalibrationData(["\n\n".join(lines)]), has_tokenizer=True)
    assert texts.source == "your text" and texts.calibration and texts.held_out
    assert sorted(texts.calibration + texts.held_out) == lines


@pytest.mark.parametrize(
    ("has_tokenizer", "source"), [(True, "built-in sentences"), (False, "random tokens")]
)
def test_the_source_says_what_stands_in(has_tokenizer, source):
    texts = stand_ins.sentences(CalibrationData(), has_tokenizer)
    assert texts.source == source and not set(texts.calibration) & set(texts.held_out)


@pytest.mark.parametrize("model", [models.t5, models.bert])
def test_text_that_no_tokenizer_reads_is_refused(model):
    with pytest.raises(InputError, match="cannot read your text"):
        hub.export(model(), quantize="int8", calibration=["Some text."], capacity=8)
