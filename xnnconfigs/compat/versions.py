"""The releases of ExecuTorch and torch whose internals this package is tested against."""

from functools import cache
from importlib import metadata

SUPPORTED = {"executorch": "1.6", "torch": "2.15"}


@cache
def require_supported() -> None:
    for package, wanted in SUPPORTED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = "none"
        if found.split(".")[:2] != wanted.split("."):
            raise ImportError(
                f"xnnconfigs needs {package} {wanted}.x, and found {found}. "
                f"Run: pip install '{package}=={wanted}.*'"
            )
