"""Runs the cases that configs declare on the real runtime. docs/plugins.md has the details."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xnnconfigs.core.case import Case

if TYPE_CHECKING:
    from xnnconfigs.core.config import Config
    from xnnconfigs.testing.running import LoweredCase

__all__ = ["Case", "check", "tests_for"]


def check(
    case: Case, *, flow: str = "transform_and_lower", cpu: str | None = None, **options: Any
) -> "LoweredCase":
    """Lowers and runs one case, and asserts all that it declares.

    `cpu` is "host" or an emulated Arm such as "dotprod", or several with commas. The default is
    XNNCONFIGS_CPU, or else "host". `options` go to the partitioner.
    """
    from xnnconfigs.testing import running  # Plugins import this package, so it must stay light.

    return running.check(case, None, flow, options, cpu)


def tests_for(*subjects: "Config | object") -> Callable[..., None]:
    """A pytest test of each case of these configs or plugins: `test_all = tests_for(plugin)`."""
    from xnnconfigs.testing import collecting

    return collecting.tests_for(subjects)


tests_for.__test__ = False  # type: ignore[attr-defined]
