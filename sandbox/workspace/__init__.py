"""Private copies of the working folder, and the way back for what runs change in them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sandbox.workspace.changes import Changes

__all__ = ["Changes"]


def __getattr__(name: str) -> Any:
    """The file tools use parts of this package in workers, which must not load the store."""
    if name != "Changes":
        raise AttributeError(name)
    from sandbox.workspace.changes import Changes

    return Changes
