"""The four kinds of config, and the decorators that make them."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from xnnconfigs.testing import Case

Kind = Literal["rewrite", "lowering", "policy", "upstream"]
Decorator = Callable[[Callable[..., Any]], "Config"]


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
    scope: Literal["node", "delegate"] = "node"
    visitor: type | None = None
    plugin: str = ""
    case_makers: list[Callable[[], Iterable["Case"]]] = field(default_factory=list, repr=False)

    def cases(self, make: Callable[[], Iterable["Case"]]) -> Callable[[], Iterable["Case"]]:
        """Decorates a function that yields this config's test cases."""
        self.case_makers.append(make)
        return make

    def __str__(self) -> str:
        return f"Config {self.name!r} of plugin {self.plugin!r}"


def _decorator(kind: Kind, name: str | None, requires: Iterable[str], **fields: Any) -> Decorator:
    def make(body: Callable[..., Any]) -> Config:
        doc = inspect.getdoc(body) or ""
        return Config(kind, name or body.__name__, body, doc, requires=tuple(requires), **fields)

    return make


def lowering(
    *ops: Any,
    name: str | None = None,
    keeps_half: bool = False,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Decorator:
    """Makes a config of `body(builder, *arguments of the op)`, which returns the op's result.

    The body sees float16 operands as float32, unless `keeps_half` is set.
    """
    fields = {"keeps_half": keeps_half, "default": default, "overrides": overrides}
    return _decorator("lowering", name, requires, ops=ops, **fields)


def rewrite(
    *ops: Any,
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Decorator:
    """Makes a config of `body(graph, node)`, which returns a node to use instead, or None.

    With no ops named, the body sees every call.
    """
    return _decorator("rewrite", name, requires, ops=ops, default=default, overrides=overrides)


def policy(
    *,
    scope: Literal["node", "delegate"] = "node",
    name: str | None = None,
    default: bool = True,
    overrides: str | None = None,
    requires: Iterable[str] = (),
) -> Decorator:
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
    return Config(
        "upstream", name, config, doc, default=default, overrides=overrides, visitor=visitor
    )
