"""Signing in and out. Sessions are in the store, so any replica can answer any page."""

import asyncio
import re
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from sandbox.store.tokens import SESSION_LIFETIME, Role, Tokens
from sandbox.web.console.rendering import read_form, render
from sandbox.web.guard import cookie_name
from sandbox.web.problems import Problem

_OWN_PAGE = re.compile(r"(/\w+)+", re.ASCII)


def routes(tokens: Tokens) -> APIRouter:
    router = APIRouter()

    @router.get("/login")
    def login_page(to: str = "/") -> Response:
        return render("login.html", to=to, error=None)

    @router.post("/login")
    async def login(request: Request) -> Response:
        form = await read_form(request)
        secret, to = form.get("token", "").strip(), form.get("to", "/")
        token = await asyncio.to_thread(tokens.find, secret)
        if token is None:
            return render("login.html", 403, to=to, error="This token is unknown or revoked.")
        if token.role is not Role.APPROVER:
            return render("login.html", 403, to=to, error="A caller's token cannot sign in.")
        response = see(to if _OWN_PAGE.fullmatch(to) else "/")
        secure = request.headers["origin"].startswith("https:")
        # Lax, so that a link in a chat opens its request. The guard checks every form's origin.
        name, session = cookie_name(request), await asyncio.to_thread(tokens.sign_in, token)
        response.set_cookie(
            name, session, SESSION_LIFETIME, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @router.post("/logout")
    def logout(request: Request) -> Response:
        tokens.sign_out(request.cookies[cookie_name(request)])
        response = see("/login")
        response.delete_cookie(cookie_name(request))
        return response

    return router


def see(path: str, **query: str) -> Response:
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303)


def refusal(request: Request, problem: Problem) -> Response:
    if problem.status != 401:
        return render("problem.html", problem.status, problem=problem)
    path = request.scope["path"]
    return see("/login", to=path) if request.method == "GET" and path != "/" else see("/login")
