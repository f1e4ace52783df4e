"""What users and plugin authors may catch."""

from xnnconfigs.core.errors import (
    InputError,
    LoweringError,
    LoweringWarning,
    PluginError,
    StrictError,
    blamed_on,
    unknown,
)

__all__ = [
    "InputError",
    "LoweringError",
    "LoweringWarning",
    "PluginError",
    "StrictError",
    "blamed_on",
    "unknown",
]
