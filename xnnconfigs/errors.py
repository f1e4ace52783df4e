"""What users and plugin authors may catch."""

from xnnconfigs.core.errors import (
    CheckError,
    InputError,
    LoweringError,
    LoweringWarning,
    PluginError,
    StrictError,
)

__all__ = [
    "CheckError",
    "InputError",
    "LoweringError",
    "LoweringWarning",
    "PluginError",
    "StrictError",
]
