"""The constants behind decoding's speed. docs/benchmarks.md says how to check them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    tile_scores: int = 3_200_000
    """The scores of one tile should stay in the processor's cache between the two matmuls."""
    least_tile_rows: int = 256
    """With fewer, packing the keys costs more than the tile saves."""
    length_step: int = 16
    """XNNPACK plans its memory anew whenever a size grows, so a cache's length grows in steps."""
    most_heads: int = 128
    """Each key head of each sample gets nodes of its own, up to this many."""
    most_narrow_rows: int = 8
    """With up to this many query rows, the keys are a linear's input and are not packed."""
    least_narrow_keys: int = 512
    """With a smaller capacity, that saves less than its further nodes cost."""
    widest_window: float = 2 / 3
    """A window is copied out of its cache, which pays up to this share of the capacity."""
    most_merged_outputs: int = 1_024
    """Cutting a wider result apart again costs a prefill more than a decode step gains."""


TUNING = Tuning()
