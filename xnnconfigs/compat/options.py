"""The options of upstream configs, which they declare nowhere."""

from collections.abc import Iterable


def option_names(configs: Iterable[type]) -> set[str]:
    """They read options with kwargs.get("name"), so the names are constants of their code."""
    found: set[str] = set()
    for kind in {base for config in configs for base in config.__mro__}:
        if code := getattr(vars(kind).get("__init__"), "__code__", None):
            found.update(c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
            found.update(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    return found
