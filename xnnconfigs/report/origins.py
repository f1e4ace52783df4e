"""What the model called, for a node that decomposition or a rewrite made."""

from dataclasses import dataclass

from torch.fx import Node

from xnnconfigs import fx

PLUGINS = {
    "activations": "log_sigmoid hardsigmoid glu celu".split(),
    "detection": "roi_align deform_conv2d".split(),
    "linalg": "linalg_inv linalg_inv_ex inverse linalg_solve".split(),
    "scatter": ["scatter_reduce"],
    "vision": "pixel_unshuffle channel_shuffle adaptive_avg_pool2d upsample_bicubic2d".split(),
}
"""The ops of the plugin packages that come with this project."""


@dataclass(frozen=True)
class Origin:
    node: str  # Its name in the exported program.
    op: str  # Such as "upsample_nearest2d".
    function: str  # Such as "interpolate".


def origin_of(node: Node) -> Origin:
    name, op = node.name, fx.base_name(node)
    sources = node.meta.get("from_node")
    while sources:
        if sources[0].target.startswith("aten."):
            name, op = sources[0].name, sources[0].target.split(".")[1]
        sources = sources[0].from_node
    op = op.strip("_")
    kind, _, function = (node.meta.get("torch_fn") or ("", ""))[1].partition(".")
    is_plain = function and not function.startswith("__") and not kind.startswith("OpOverload")
    return Origin(name, op, function.rstrip("_") if is_plain else op)


def plugin_for(origin: Origin) -> str | None:
    return next((plugin for plugin, ops in PLUGINS.items() if origin.op in ops), None)
