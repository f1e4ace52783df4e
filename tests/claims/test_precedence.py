import pytest

from xnnconfigs import Cause, Refusal, lowering, upstream_pair
from xnnconfigs.claims.claim import Claim
from xnnconfigs.claims.precedence import Turn, decide

ANSWERS = {"takes": ["node"], "dtype": Refusal("dtype", Cause.DTYPE), "refuses": Refusal("refuses")}


def turn(words):
    """Such as "ours takes", "stock refuses off", or "ours takes barred" by stock's switch."""
    name, answer, *switch = words.split()
    config = upstream_pair(object, None, name=name)
    if name in ("ours", "plugin"):
        config = lowering("op", name=name)(print)
    config.plugin = name
    barred = Refusal("off", Cause.SWITCHED_OFF) if switch else None
    return Turn(config, lambda: ANSWERS[answer], barred, switch == ["off"])


@pytest.mark.parametrize(
    ("turns", "verdict"),
    [
        (["ours takes", "stock takes"], "ours"),
        (["ours refuses", "plugin takes"], "plugin"),
        (["ours refuses", "pair takes"], "pair"),
        (["ours dtype", "stock takes"], "stock"),
        (["ours refuses", "stock takes"], "ours: refuses"),
        (["ours dtype", "stock refuses"], "ours: dtype"),
        (["ours takes off", "stock takes"], "stock"),
        (["ours takes off", "stock refuses"], "ours: off"),
        (["ours refuses off", "stock dtype"], "stock: dtype"),
        (["ours refuses off"], "ours: refuses"),
        (["ours takes barred", "stock takes off"], "ours: off"),
        (["ours dtype", "stock takes off"], "ours: dtype"),
        (["stock takes off"], "stock: off"),
    ],
)
def test_who_gets_a_node_or_the_blame(turns, verdict):
    result = decide("node", [turn(words) for words in turns])
    if isinstance(result, Claim):
        assert result.config.name == verdict
    else:
        assert f"{result.config}: {result.refusal.reason}" == verdict
