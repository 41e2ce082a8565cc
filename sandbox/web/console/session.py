"""Signing in and out. Sessions are in the store, so any replica can answer any page."""

import re

from fastapi import APIRouter, Request, Response

from sandbox.store.tokens import SESSION_LIFETIME, Role, Tokens
from sandbox.web.console.rendering import Form, render, see
from sandbox.web.guard import cookie_name
from sandbox.web.problems import Problem

_OWN_PAGE = re.compile(r"(/\w+)+", re.ASCII)


router = APIRouter()


@router.get("/login")
def login_page(to: str = "/") -> Response:
    return render("login.html", to=to, error=None)


@router.post("/login")
def login(request: Request, form: Form) -> Response:
    tokens: Tokens = request.app.state.tokens
    secret, to = form.get("token", "").strip(), form.get("to", "/")
    token = tokens.find(secret)
    if token is None:
        return render("login.html", 403, to=to, error="This token is unknown or revoked.")
    if token.role is not Role.APPROVER:
        return render("login.html", 403, to=to, error="Only an approver's token can sign in.")
    response = see(to if _OWN_PAGE.fullmatch(to) else "/")
    secure = request.headers["origin"].startswith("https:")
    # Lax, so that a link in a chat opens its request. The guard checks every form's origin.
    name, session = cookie_name(request), tokens.sign_in(token)
    response.set_cookie(
        name, session, SESSION_LIFETIME, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/logout")
def logout(request: Request) -> Response:
    request.app.state.tokens.sign_out(request.cookies[cookie_name(request)])
    response = see("/login")
    response.delete_cookie(cookie_name(request))
    return response


def refusal(request: Request, problem: Problem) -> Response:
    if problem.status != 401:
        return render("problem.html", problem.status, problem=problem)
    path = request.scope["path"]
    return see("/login", to=path) if request.method == "GET" and path != "/" else see("/login")
