import pytest
import torch

from tests.helpers import export
from xnnconfigs.hub.trace_errors import trace_failure


def test_a_range_that_the_trace_contradicts_is_said_in_our_words():
    rows = [{0: torch.export.Dim.DYNAMIC(min=1, max=2)}]
    with pytest.raises(ValueError, match="inferred ranges") as caught:
        export(lambda x: x * 2, torch.ones(2, 4), dynamic=tuple(rows))
    assert "holds only for some sizes" in trace_failure(caught.value)
