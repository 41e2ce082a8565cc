"""Turns the forms of a request's page into answers."""

import re
from collections.abc import Mapping
from contextlib import suppress

from sandbox.approvals import Answer, ApprovalRequest
from sandbox.store.records import digest, to_json
from sandbox.web.access import Access
from sandbox.web.console import editing
from sandbox.web.problems import Problem

Fields = Mapping[str, str]


def shown(call_id: str, form: Fields) -> dict[str, int]:
    """The requests that were on the page, each with its revision. The form answers no others."""
    pairs = re.findall(r"(\w+):(\d{1,9})", form.get("shown", ""), re.ASCII)
    return {each: int(revision) for each, revision in pairs} or {call_id: 0}


def give(access: Access, call_id: str, revision: int, form: Fields) -> None:
    try:
        access.answer(call_id, _answer(access, call_id, revision, form))
    except Problem:
        if not _is_repeat(access, call_id, form):
            raise


def unseen_edit(access: Access, call_id: str, form: Fields) -> ApprovalRequest | None:
    """The edited call, if it changes a file in a way that the form has not shown yet."""
    if form.get("answer") != "edit":
        return None
    with suppress(Problem):  # Giving the answer meets the same problem, and reports it.
        request = access.request(call_id)
        edited = access.preview_edit(call_id, editing.edited(request.arguments, form))
        seen = form.get("previewed") == fingerprint(edited) or edited.diff == request.diff
        return None if edited.diff is None or seen or request.void else edited
    return None


def fingerprint(edited: ApprovalRequest) -> str:
    return digest(to_json([edited.arguments, edited.diff]))


def _answer(access: Access, call_id: str, revision: int, form: Fields) -> Answer:
    match form.get("answer"):
        case "approve":
            return Answer.approve(revision=revision)
        case "allow":
            return Answer.approve(for_run=True, only=form.get("only", ""), revision=revision)
        case "reject":
            return Answer.reject(form.get("reason", "").strip())
        case "edit":
            arguments = editing.edited(access.request(call_id).arguments, form)
            return Answer.edit(arguments, revision=revision)
    raise Problem(422, "The form holds no answer.")


def _is_repeat(access: Access, call_id: str, form: Fields) -> bool:
    """Whether this very answer of this person's stands, as after a second press on a slow link."""
    call, name, kind = access.call(call_id), access.token.name, form.get("answer")
    mine = [each for each in call.answers if each.approver == name]
    if not mine or mine[-1].action != ("approve" if kind == "allow" else kind):
        return False
    if kind == "reject":
        return form.get("reason", "").strip() == call.reason
    arguments = call.arguments
    with suppress(Problem):  # The log has an edit only once the run has acted on it.
        request = access.request(call_id)
        if name not in request.approvals:
            return False
        arguments = request.arguments
    if kind == "edit":
        return arguments == editing.edited(arguments or {}, form)
    return kind == "approve" or bool(access.allowances(call))
