"""What a decoder needs of a drafter."""

from typing import Protocol

from torch.export import ExportedProgram

from xnnconfigs.core.routine import Step


class Drafter(Protocol):
    """Its steps run before each run of the model, after those of the earlier drafters.

    They may write tokens to the context's `text` from `end` on, and raise `end` up to
    `draft_limit`. A wrong draft costs time, and never changes a result.
    """

    def regions(self) -> dict[str, ExportedProgram]:
        """Traces the regions that its steps call."""

    def steps(self) -> list[Step]: ...
