"""Says in our own words why torch.export gave up on a model."""

import traceback
from pathlib import Path

_ON_DATA = ("GuardOnDataDependentSymNode", "DataDependentOutputException")
_ON_SIZES = ("Constraints violated", "Guard failed", "specialized it to be", "inferred ranges")


def trace_failure(error: Exception) -> str:
    kind, text = type(error).__name__, str(error).strip()
    if kind in _ON_DATA or "data-dependent" in text:
        return f"{_place(error)} branches on a tensor's values, and a file holds only one branch"
    if any(words in text for words in _ON_SIZES):
        return (
            "its code holds only for some sizes of its input. Try a smaller --capacity, "
            "--chunk 1, --batch 1 or a fixed --image-size"
        )
    return f"{kind}: {text.partition(chr(10))[0]}"


def _place(error: Exception) -> str:
    """The innermost line that is not torch's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "torch" not in Path(frame.filename).parts]
    if not own:
        return "its code"
    return f"{own[-1].name} ({Path(own[-1].filename).name}, line {own[-1].lineno})"
