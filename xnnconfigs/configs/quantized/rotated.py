"""A rotation of the last axis, where no weight can take it in."""

from collections.abc import Iterator

from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite
from xnnconfigs.configs.samples import batch_and_length
from xnnconfigs.core.sizes import dynamic_count
from xnnconfigs.quantization.basis import rotated


def _rotated_channels(x: Tensor, blocks: Tensor, across: Tensor | None) -> Tensor:
    return rotated(x, blocks, across).contiguous()


@composite(_rotated_channels, like=lambda x, *matrices: x.new_empty(x.shape))
def rotated_channels(b: Builder, x: Value, blocks: Value, across: Value | None) -> Value:
    """Serializes a rotation within each run of channels, and then across the runs."""
    size = blocks.shape[0]
    count = x.shape[-1] // size
    if dynamic_count(x.shape) > 1 and not across and x.ndim == 3:
        # A reshape infers one size, and a convolution's groups need none.
        filters = b.concat([b.transpose(blocks, 0, 1)] * count, 0)[..., None, None]
        images = b.permute(x[:, :, None], (0, 3, 1, 2))
        return b.squeeze(b.permute(b.conv2d(images, filters, groups=count), (0, 2, 3, 1)), 2)
    runs = b.reshape(x, (*x.shape[:-1], count, size)) @ blocks
    if across:
        runs = b.transpose(b.transpose(runs, -1, -2) @ across, -1, -2)
    return b.reshape(runs, x.shape)


def with_rotation(
    graph: GraphEditor, x: Node, blocks: Tensor | None, across: Tensor | None
) -> Node:
    if blocks is None:
        return x
    matrices = [None if matrix is None else _constant(graph, matrix) for matrix in (blocks, across)]
    return graph.call(rotated_channels.op, x, *matrices)


def _constant(graph: GraphEditor, matrix: Tensor) -> Node:
    """All layers share it."""
    return graph.once(
        ("rotation", matrix.contiguous().numpy().tobytes()), lambda: graph.constant(matrix)
    )


# Cases.


@rotated_channels.cases
def _cases() -> Iterator[Case]:
    blocks, across = randn(4, 4), randn(3, 3)
    yield Case(lambda x: rotated_channels(x, blocks, across), randn(2, 3, 12))
    for runs in (None, across):
        yield Case(lambda x, runs=runs: rotated_channels(x, blocks, runs), **batch_and_length(12))
