"""Signing in and out. The cookie holds the token, so any replica can answer any page."""

import asyncio
import re
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from sandbox.web.console.rendering import read_form, render
from sandbox.web.guard import cookie_name
from sandbox.web.problems import Problem
from sandbox.web.tokens import Role, Tokens

LIFETIME = 7 * 24 * 3600  # seconds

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
        response.set_cookie(
            cookie_name(request), secret, LIFETIME, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @router.post("/logout")
    def logout(request: Request) -> Response:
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
