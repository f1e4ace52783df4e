"""Our own preprocess under stock's name.

ExecuTorch picks a preprocess by comparing a delegate's id with class names, and then writes the
same id into the .pte, where the runtime needs "XnnpackBackend".
"""

from torch.fx import GraphModule

_RUNTIME_NAME = "XnnpackBackend"


class BackendId(str):
    """Equals the name of our class until the delegate is serialized, and stock's from then on."""

    serialized = False
    class_name: str

    @classmethod
    def finding(cls, preprocess: type) -> "BackendId":
        backend_id = cls(_RUNTIME_NAME)
        backend_id.class_name = preprocess.__name__
        return backend_id

    @property
    def current(self) -> str:
        return _RUNTIME_NAME if self.serialized else self.class_name

    def __eq__(self, other: object) -> bool:
        return self.current == (other.current if isinstance(other, BackendId) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.current)


def discard_fused_copy(owner: GraphModule, tag: str) -> None:
    """ExecuTorch copies a delegate's nodes into a submodule, and leaves it behind in a branch."""
    owner.delete_submodule(f"fused_{tag}")
