"""What a program's results mean, which decides how their error is measured."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.graph import behind
from xnnconfigs.analysis.layers import CONVOLUTIONS, LINEARS
from xnnconfigs.analysis.selections import is_ranking, selects

aten = torch.ops.aten
_PICKS = (
    *(aten.select.int, aten.slice.Tensor, aten.index_select.default),
    *(aten._to_copy.default, *fx.KEEPS_ELEMENTS),
)
_LOG_SOFTMAX = (aten.log_softmax.int, aten._log_softmax.default)
_SOFTMAX = (aten.softmax.int, aten._softmax.default)
_CLAMPS = (aten.clamp_min.default, aten.clamp.default, aten.expand.default, aten.expand_as.default)
_LAYERS = (*LINEARS, *CONVOLUTIONS)
_AFTER_A_HEAD = (
    *(*_PICKS, aten.flatten.using_ints, aten.mean.dim, aten.adaptive_avg_pool2d.default),
    *(aten.relu.default, aten.dropout.default),
)


class Meaning(Enum):
    LOGITS = auto()  # Over a vocabulary.
    CLASSES = auto()  # A classifier's logits.
    PROBABILITIES = auto()  # Their softmax.
    LIKELY_CLASSES = auto()  # One row for each picture, sound or text, from a last layer.
    SCORES = auto()  # Rows from a last layer, which may be logits or not.
    EMBEDDING = auto()
    CHOICE = auto()  # Integers, such as a rounded count.
    SIGNAL = auto()


@dataclass(frozen=True)
class Measured:
    """A tensor by which a quantized model is judged: a result, or what one is selected from."""

    output: int
    meaning: Meaning
    reader: str | None = None  # The node that selects. Quantizing keeps its name.
    operand: int = 0

    @property
    def label(self) -> str:
        result = f"output {self.output}"
        return f"what {result} is selected from" if self.reader else result

    def node_in(self, snapshot: Snapshot) -> Node:
        if not self.reader:
            return snapshot.results[self.output]
        reader = next(node for node in snapshot.graph.nodes if node.name == self.reader)
        return reader.all_input_nodes[self.operand]


def measured(snapshot: Snapshot, vocabulary_sizes: set[int]) -> list[Measured]:
    """A last digit can change what topk, a threshold or NMS selects, so their sources count."""
    found: dict[Node, Measured] = {}
    for index, result in enumerate(snapshot.results):
        if not isinstance(result, Node) or not fx.dtype(result):
            continue
        selected = _selected_from(result)
        for source, reader in selected.items():
            operand = reader.all_input_nodes.index(source)
            meaning = meaning_of(source, vocabulary_sizes)
            found.setdefault(source, Measured(index, meaning, reader.name, operand))
        if not selected:
            found[result] = Measured(index, meaning_of(result, vocabulary_sizes))
    return list(found.values())


def ranked_sources(snapshot: Snapshot) -> list[Measured]:
    """Returns the scores by which a top-k or a sort picks rows that further layers work on.

    A router is none: it picks experts for each row, and the rows stay in their order.
    """
    found = []
    for node in filter(is_ranking, snapshot.graph.nodes):
        named = fx.arguments(node)
        scores, after = named["self"], behind(node, lambda n: n.users)
        if not _is_float(scores) or not any(fx.op(each) in _LAYERS for each in after):
            continue
        if _picks_by_the_row(node):
            continue
        outputs = [at for at, result in enumerate(snapshot.results) if result in after]
        found += [Measured(at, Meaning.SIGNAL, node.name) for at in outputs[:1]]
    return found


def _picks_by_the_row(ranking: Node) -> bool:
    """Whether it ranks the outputs of one linear against each other."""
    named = fx.arguments(ranking)
    scores, dim = named["self"], named.get("dim", -1)
    if (
        dim is None
        or not fx.shape(scores)
        or dim % len(fx.shape(scores)) != len(fx.shape(scores)) - 1
    ):
        return False
    while fx.op(scores) not in LINEARS:
        alike = [
            n
            for n in scores.all_input_nodes
            if fx.dtype(n) and fx.shape(n)[-1:] == fx.shape(scores)[-1:]
        ]
        if not alike:
            return False
        scores = alike[0]
    return True


def _selected_from(result: Node) -> dict[Node, Node]:
    """The last float tensors behind it that no selection has touched, each with a reader."""
    tail = behind(result, lambda n: () if _ends_the_tail(n) else n.all_input_nodes)
    computed: set[Node] = set()  # From a layer.
    touched: set[Node] = set()
    for node in tail:
        operands = node.all_input_nodes
        if fx.op(node) in _LAYERS or computed.intersection(operands):
            computed.add(node)
        jumps = selects(node) or _is_a_threshold(node, result)
        if touched.intersection(operands) or (jumps and node in computed):
            touched.add(node)
    return {
        source: reader
        for reader in reversed(tail)
        if reader in touched
        for source in reader.all_input_nodes
        if source in computed - touched and _is_float(source)
    }


def _ends_the_tail(node: Node) -> bool:
    """A layer on the rows that a threshold has left cannot be compared row by row."""
    return fx.op(node) in _LAYERS and not fx.data_sizes(node)


def _is_a_threshold(node: Node, result: Node) -> bool:
    """A comparison that only feeds a `where`, as in an activation, is none."""
    compares = fx.dtype(node) == torch.bool and any(map(_is_float, node.all_input_nodes))
    return compares and (bool(fx.data_sizes(result)) or not _is_float(result))


def _is_float(node: Node) -> bool:
    return bool(fx.dtype(node)) and fx.tensors(node)[0].is_floating_point()


def vocabularies(snapshots: Iterable[Snapshot]) -> set[int]:
    """The sizes of the embeddings in which an input of the program is looked up."""
    found = set()
    for snapshot in (region for method in snapshots for region in method.regions):
        for node in snapshot.graph.find_nodes(op="call_function", target=aten.embedding.default):
            table, indices = node.all_input_nodes
            rows, width = fx.shape(table)
            if before_picking(indices) in snapshot.inputs and rows != width:
                found.add(rows)
    return found


def before_picking(result: Node) -> Node:
    """All rows, of a result that keeps only some, as a decoder keeps the last token's logits."""
    while fx.op(result) in _PICKS or _adjusts_picked(result):
        source = result.all_input_nodes[0]
        if fx.op(result) in _PICKS and fx.shape(source)[-1:] != fx.shape(result)[-1:]:
            break
        result = source
    return result


def _adjusts_picked(node: Node) -> bool:
    """Such as a bonus for one token, or padding up to a tokenizer's size."""
    pads = (aten.pad.default, aten.constant_pad_nd.default)
    if fx.op(node) not in (aten.add.Tensor, *pads) or not isinstance(node.args[0], Node):
        return False
    first, *others = node.all_input_nodes
    is_small = all(fx.dtype(other) and len(fx.shape(other)) <= 1 for other in others)
    return is_small and fx.op(first) in (*_PICKS, *pads) and len(fx.shape(node)) == 3


def meaning_of(result: Node, vocabulary_sizes: set[int]) -> Meaning:
    shape = fx.shape(result)
    if not _is_float(result):
        return Meaning.SIGNAL if fx.tensors(result)[0].is_complex() else Meaning.CHOICE
    if not shape or shape[-1] == 1:
        return Meaning.SIGNAL
    source, last = before_picking(result), len(fx.shape(before_picking(result))) - 1
    softmax = match.call(source, *_LOG_SOFTMAX, *_SOFTMAX)
    if softmax and softmax["dim"] in (-1, last):
        if fx.op(source) in _SOFTMAX:
            return Meaning.PROBABILITIES
        return Meaning.CLASSES if len(shape) == 2 else Meaning.LOGITS
    for x, length in match.quotient(source):
        while fx.op(length) in _CLAMPS:
            length = length.args[0]
        if fx.op(length) is aten.linalg_vector_norm.default and length.args[0] is x:
            return Meaning.EMBEDDING
    if fx.shape(source)[-1] in vocabulary_sizes:
        return Meaning.LOGITS
    return _meaning_of_rows(result) if len(shape) in (2, 3) else Meaning.SIGNAL


def _meaning_of_rows(result: Node) -> Meaning:
    head, has_one_row = result, len(fx.shape(result)) == 2
    while fx.op(head) in _AFTER_A_HEAD:
        head = head.all_input_nodes[0]
    if fx.op(head) not in (_LAYERS if has_one_row else LINEARS):
        return Meaning.SIGNAL
    ops = {fx.op(node) for node in behind(head, lambda n: n.all_input_nodes)}
    reads_media = not ops.isdisjoint((*CONVOLUTIONS, aten.embedding.default))
    return Meaning.LIKELY_CLASSES if has_one_row and reads_media else Meaning.SCORES
