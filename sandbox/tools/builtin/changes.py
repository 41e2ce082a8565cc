"""Lets a model ask for its changes to be applied. It runs in the host."""

from sandbox.models import CallInfo


def apply_changes(call: CallInfo) -> dict[str, object]:
    """Ask the user to apply all your changes. Until then, they are only in a private copy."""
    from sandbox.workspace import Changes

    if not call.file_state:
        raise PermissionError("A person must approve each apply, after seeing its diff.")
    changes = Changes(None, call.run_id)
    applied = changes.apply(call.file_state)
    return {"applied": applied, "left_out": changes.review().left_out, "digest": call.file_state}
