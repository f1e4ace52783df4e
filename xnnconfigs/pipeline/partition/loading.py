"""Cuts a delegate with large weights, to lower the peak of memory while it loads.

The runtime holds a delegate's weights twice until all of them are packed. With parts of 4/7, 2/7
and 1/7, in this order, the peak is 8/7 of the weights instead of twice them.
"""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate

from torch.fx import Node

from xnnconfigs.analysis.program_state import bytes_of
from xnnconfigs.analysis.stages import Unit

_LEAST_BYTES = 32 * 2**20
_MOST_DELEGATES = 3
_LEEWAY = 0.04  # How far a cut may move, as a share of the weights, to find a narrow place.


def cut_for_loading(units: list[Unit], constants: Collection[Node]) -> None:
    def weight(unit: Unit) -> int:
        read = {n for node in unit.nodes for n in node.all_input_nodes if n in constants}
        return bytes_of(list(read))

    stages: Counter[int] = Counter()
    for unit in (unit for unit in units if unit.inside):
        stages[unit.stage] += weight(unit)
    parts = _MOST_DELEGATES - len(stages) + 1
    if not stages or parts < 2 or max(stages.values()) < _LEAST_BYTES:
        return
    stage, total = stages.most_common(1)[0]
    members = [unit for unit in units if unit.inside and unit.stage == stage]
    shares = list(accumulate(weight(unit) / total for unit in members))
    widths = _crossing(members)
    cuts = set()
    for part in range(1, parts):
        target = (2**parts - 2 ** (parts - part)) / (2**parts - 1)
        indices = [i for i, share in enumerate(shares) if _LEEWAY < share < 1 - _LEEWAY]
        misses = {i: max(abs(shares[i] - target), _LEEWAY) for i in indices}
        if indices:
            cuts.add(min(indices, key=lambda i: (misses[i], widths[i])))
    for unit in units:
        unit.stage += len(cuts) * (unit.stage > stage)
    for index, unit in enumerate(members):
        unit.stage += sum(cut < index for cut in cuts)


def _crossing(members: list[Unit]) -> list[int]:
    """For a cut after each unit, how many results would have to cross it."""
    position = {unit: index for index, unit in enumerate(members)}
    changes = [0] * len(members)
    for index, unit in enumerate(members):
        changes[index] += 1
        changes[max((position.get(user, index) for user in unit.users), default=index)] -= 1
    return list(accumulate(changes))
