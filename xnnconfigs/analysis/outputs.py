"""What a program's results mean, which decides how their error is measured."""

from collections.abc import Iterable
from enum import StrEnum

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.layers import CONVOLUTIONS, LINEARS

aten = torch.ops.aten
_PICKS = (aten.select.int, aten.slice.Tensor, aten._to_copy.default, *fx.KEEPS_ELEMENTS)
_LOG_SOFTMAX = (aten.log_softmax.int, aten._log_softmax.default)
_SELECTIONS = (aten.topk, aten.sort, aten.argsort, aten.argmax, aten.argmin, aten.nonzero)
_CLAMPS = (aten.clamp_min.default, aten.clamp.default, aten.expand.default, aten.expand_as.default)


class Meaning(StrEnum):
    LOGITS = "logits"
    EMBEDDING = "embedding"
    CHOICE = "choice"  # Such as a class or a token.
    SIGNAL = "signal"


def vocabularies(snapshots: Iterable[Snapshot]) -> set[int]:
    """The sizes of the embeddings in which an input of the program is looked up."""
    found = set()
    for snapshot in snapshots:
        for node in snapshot.graph.find_nodes(op="call_function", target=aten.embedding.default):
            table, indices = node.all_input_nodes
            rows, width = fx.shape(table)
            if before_picking(indices) in snapshot.inputs and rows != width:
                found.add(rows)
    return found


def before_picking(result: Node) -> Node:
    """All rows, of a result that keeps only some, as a decoder keeps the last token's logits."""
    while fx.op(result) in _PICKS:
        source = result.all_input_nodes[0]
        if fx.shape(source)[-1:] != fx.shape(result)[-1:]:
            break
        result = source
    return result


def meaning_of(result: object, vocabulary_sizes: set[int]) -> Meaning | None:
    """None for what cannot be compared element by element, such as the boxes that a score picks."""
    if not isinstance(result, Node) or not fx.dtype(result) or fx.tensors(result)[0].is_complex():
        return None
    if not fx.tensors(result)[0].is_floating_point():
        return None if fx.data_sizes(result) else Meaning.CHOICE
    if _is_selected(result):
        return None
    if not fx.shape(result):
        return Meaning.SIGNAL
    source, last = before_picking(result), len(fx.shape(before_picking(result))) - 1
    log_softmax = match.call(source, *_LOG_SOFTMAX)
    if log_softmax and log_softmax["dim"] in (-1, last):
        return Meaning.LOGITS
    for x, length in match.quotient(source):
        while fx.op(length) in _CLAMPS:
            length = length.args[0]
        if fx.op(length) is aten.linalg_vector_norm.default and length.args[0] is x:
            return Meaning.EMBEDDING
    return Meaning.LOGITS if fx.shape(result)[-1] in vocabulary_sizes else Meaning.SIGNAL


def _is_selected(result: Node) -> bool:
    """Whether, after the last layer, its elements are picked or ordered by their values."""
    behind = {result: None}
    waiting = [result]
    for node in waiting:
        if getattr(fx.op(node), "overloadpacket", None) in _SELECTIONS:
            return True
        if fx.op(node) in (*LINEARS, *CONVOLUTIONS):
            continue
        waiting += [n for n in node.all_input_nodes if n not in behind]
        behind |= dict.fromkeys(node.all_input_nodes)
    return False
