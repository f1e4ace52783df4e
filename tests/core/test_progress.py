import itertools

import pytest

from xnnconfigs.core import progress

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("seconds", "second_message"),
    [
        (1, "rounding: weight 2 of 4"),
        (10, "rounding: weight 2 of 4, about 30 s left"),
        (100, "rounding: weight 2 of 4, about 5 min left. For a quicker export, pass less"),
    ],
)
def test_a_long_step_tells_the_time_left_and_a_quicker_setting(
    monkeypatch, seconds, second_message
):
    clock, said = itertools.chain([0], itertools.count(0, seconds)), []
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(clock))
        items = list(progress.counted(said.append, "rounding: weight", "abcd", "pass less"))
    assert items == list("abcd") and said[:2] == ["rounding: weight 1 of 4", second_message]
