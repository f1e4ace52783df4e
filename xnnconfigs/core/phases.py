"""The phases in which rewrites run."""

from enum import StrEnum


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
