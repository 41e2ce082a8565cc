"""Puts a request for approval to the user of an MCP client, where the policy allows that."""

import logging

from mcp import types
from mcp.server.session import ServerSession

from sandbox.approvals import Answer, ApprovalRequest, Approvals
from sandbox.approvals.terminal import describe
from sandbox.errors import ApprovalError
from sandbox.text import one_line, visible

LONGEST = 20_000  # characters; a dialog might cut off a longer request, and so hide a part of it

log = logging.getLogger("sandbox.approvals")


def question(
    request: ApprovalRequest, session: ServerSession
) -> types.ElicitRequestFormParams | None:
    """None if this request cannot be answered in this client."""
    ability = (session.client_capabilities or types.ClientCapabilities()).elicitation
    shows_forms = ability is not None and (ability.form is not None or ability.url is None)
    message = f"Approval needed\n{describe(request)}"
    if not shows_forms or request.needs or request.status != "pending" or len(message) > LONGEST:
        return None
    fields = {"approve": {"type": "boolean", "title": "Run this call", "default": False}}
    if request.scope:
        allow = {"title": "Also allow later calls", "description": visible(request.scope)}
        fields["for_run"] = {"type": "boolean", "default": False, **allow}
    fields["reason"] = {"type": "string", "title": "If not, tell the model why"}
    schema = {"type": "object", "properties": fields, "required": ["approve"]}
    return types.ElicitRequestFormParams(message=message, requested_schema=schema)


def record(
    approvals: Approvals, shown: ApprovalRequest, given: object, session: ServerSession
) -> None:
    """Only a ticked box approves, since some clients accept a form without showing it."""
    if not isinstance(given, types.ElicitResult) or given.action == "cancel":
        return
    form = (given.action == "accept" and given.content) or {}
    client = session.client_params.client_info.name if session.client_params else ""
    by = one_line(f"user of the MCP client {client[:60]}".strip())
    if form.get("approve") is True:
        for_run = form.get("for_run") is True
        answer = Answer.approve(for_run=for_run, by=by, typed=True, revision=shown.revision)
    else:
        answer = Answer.reject(str(form.get("reason") or "")[:1_000], by=by, typed=True)
    try:
        approvals.answer(shown.id, answer)
    except ApprovalError as error:
        log.warning("The client's answer to %s does not count: %s", shown.id, error)
