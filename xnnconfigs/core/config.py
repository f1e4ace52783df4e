"""The kinds of config, and the decorators that make them."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from xnnconfigs.core.errors import unknown

if TYPE_CHECKING:
    from torch.fx import Node

    from xnnconfigs.core.case import Case

Kind = Literal["rewrite", "lowering", "policy", "upstream", "technique"]
Scope = Literal["node", "delegate"]
TECHNIQUE_METHODS = ("observe", "transform", "round", "range", "fits_half")
Body: TypeAlias = Callable[..., Any]
CaseMaker: TypeAlias = Callable[[], Iterable["Case"]]
NodeRewrite: TypeAlias = Callable[["Node"], object]
"""What a whole-graph pass does at each node."""
Names: TypeAlias = str | Iterable[str] | None


class Phase(StrEnum):
    """In the order in which they run. docs/plugins.md says what each may rely on."""

    CANONICALIZE = "canonicalize"
    EXPOSE = "expose"
    FOLD = "fold"
    QUANTIZE = "quantize"
    SIMPLIFY = "simplify"
    FUSE = "fuse"
    CLEAN_UP = "clean-up"
    DECOMPOSE = "decompose"
    LEGALIZE = "legalize"


@dataclass(eq=False)
class Config:
    """A named unit that users can list, switch off and test. Make one with a decorator."""

    kind: Kind
    name: str
    body: Any
    doc: str = ""
    ops: tuple[Any, ...] = ()
    default: bool = True
    overrides: str | None = None
    requires: tuple[str, ...] = ()
    keeps_half: bool = False
    scope: Scope = "node"
    visitor: type | None = None
    plugin: str = ""
    case_makers: list[CaseMaker] = field(default_factory=list, repr=False)
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    phase: Phase | None = None
    is_graph_pass: bool = False

    def cases(self, make: CaseMaker) -> CaseMaker:
        """Decorates a function that yields this config's test cases."""
        self.case_makers.append(make)
        return make

    def __str__(self) -> str:
        return f"Config {self.name!r} of plugin {self.plugin!r}"


class Rewrite(Config):
    """Changes the ATen graph, before anything is decomposed."""


class Lowering(Config):
    """Composes an op of XNNPACK nodes."""


class Policy(Config):
    """Has the last word on a node, or on a would-be delegate."""


class Upstream(Config):
    """An XNNPartitionerConfig and its NodeVisitor, as ExecuTorch writes them."""


class TechniqueConfig(Config):
    """Observes activations, transforms them, or rounds weights, while a model is quantized."""


_TYPES = {
    "rewrite": Rewrite,
    "lowering": Lowering,
    "policy": Policy,
    "upstream": Upstream,
    "technique": TechniqueConfig,
}


def typed_copy(config: Config) -> Config:
    """A copy whose type is its kind, also of a Config that was made without a decorator."""
    return _TYPES[config.kind](**{f.name: getattr(config, f.name) for f in fields(Config)})


def names(given: Names) -> list[str]:
    """One name counts as a list of one."""
    return [given] if isinstance(given, str) else list(given or ())


def _decorator(
    kind: Kind, name: str | None, requires: Names, **settings: Any
) -> Callable[[Body], Config]:
    def make(body: Body) -> Config:
        doc = inspect.getdoc(body) or ""
        needed = tuple(names(requires))
        return _TYPES[kind](kind, name or body.__name__, body, doc, requires=needed, **settings)

    return make


def lowering(
    *ops: object,
    name: str | None = None,
    keeps_half: bool = False,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Callable[[Body], Config]:
    """Makes a config of `body(builder, *arguments of the op)`, which returns the op's result.

    The body sees float16 operands as float32, unless `keeps_half` is set.
    """
    settings = {"keeps_half": keeps_half, "default": default, "overrides": overrides}
    return _decorator("lowering", name, requires, ops=ops, **settings)


def rewrite(
    *ops: object,
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
    before: Iterable[str] = (),
    after: Iterable[str] = (),
    phase: str | None = None,
) -> Callable[[Body], Config]:
    """Makes a config of `body(graph, node)`, which returns a node to use instead, or None.

    For an op with several results, it returns a list of nodes.
    With no ops named, the body sees every call. It runs at the end of its `phase`, or by default
    after all phases. `before` and `after` name other rewrites.
    A Refusal undoes the body's edits, and shows in the report as a near miss.
    """
    order = {"before": tuple(names(before)), "after": tuple(names(after))}
    if phase not in (None, *Phase):
        raise ValueError(f"{unknown('phase', str(phase), Phase)} There are {', '.join(Phase)}.")
    settings = {"default": default, "overrides": overrides, **order}
    return _decorator("rewrite", name, requires, ops=ops, phase=phase and Phase(phase), **settings)


def graph_pass(*ops: object, **settings: Any) -> Callable[[Body], Config]:
    """Makes a rewrite of `body(graph, whole)`, which first looks at the whole `torch.fx.Graph`.

    The body is called once for each graph, and changes nothing. It returns the function that then
    gets each node, and that answers as a rewrite does. The settings are those of `rewrite`.
    """

    def make(body: Body) -> Config:
        config = rewrite(*ops, **settings)(body)
        config.is_graph_pass = True
        return config

    return make


def technique(
    *,
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Callable[[Body], Config]:
    """Makes a config of a class that changes how a model is quantized. Each plan makes an instance.

    It may have any of the methods `observe(activation, x)`, `transform(activation)`,
    `round(block)`, `range(activation)` and `fits_half(activation)`.
    """
    decorate = _decorator("technique", name, requires, default=default, overrides=overrides)

    def make(kind: Body) -> Config:
        if not any(hasattr(kind, method) for method in TECHNIQUE_METHODS):
            methods = ", ".join(TECHNIQUE_METHODS)
            raise TypeError(f"A technique is a class with one of the methods {methods}.")
        return decorate(kind)

    return make


def policy(
    *,
    scope: Scope = "node",
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Callable[[Body], Config]:
    """Makes a config of `body(subject, verdict)`, which returns a Refusal, or None to allow.

    The subject is one node, or the nodes of a would-be delegate. `verdict` is the answer so far.
    """
    return _decorator("policy", name, requires, scope=scope, default=default, overrides=overrides)


def upstream_pair(
    config: type,
    visitor: type | None,
    *,
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
) -> Config:
    """Makes a config of an unchanged XNNPartitionerConfig and its NodeVisitor."""
    doc = inspect.cleandoc(config.__doc__ or "")
    name = name or config.__name__
    return Upstream(
        "upstream", name, config, doc, default=default, overrides=overrides, visitor=visitor
    )
