"""Reads a server's list of tools, so that one odd definition costs no other."""

from collections.abc import Callable

from mcp import Client, ClientSession
from mcp.client import MCPMessage, SendNext
from mcp_types.methods import validate_server_result

from sandbox.mcp.link import AS_JSON, Quota, ServerFailure
from sandbox.models import JsonObject
from sandbox.output import to_json
from sandbox.redaction import map_text

_MOST_PAGES = 100
_UNPINNED = ("_meta", "icons")


class Listing:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._odd: list[JsonObject] = []

    async def read(self, client: Client) -> dict[str, JsonObject]:
        """Definitions by name. A name that has two gets one that says `ambiguous`."""
        found: dict[str, JsonObject] = {}
        cursor, quota = None, Quota(0)
        for _ in range(_MOST_PAGES):
            self._odd = []
            page = await client.list_tools(cursor=cursor)
            tools = [tool.model_dump(**AS_JSON) for tool in page.tools] + self._odd
            if not quota.admits(to_json(tools).encode()):
                break
            for tool in map_text(tools, self._scrub):
                definition = {key: value for key, value in tool.items() if key not in _UNPINNED}
                if found.setdefault(tool["name"], definition) != definition:
                    found[tool["name"]] = {"ambiguous": True}
            if not (cursor := page.next_cursor):
                return found
        raise ServerFailure("its list of tools is too long")

    async def set_odd_ones_aside(
        self, message: MCPMessage[ClientSession], send: SendNext
    ) -> JsonObject:
        """Middleware for the SDK, which would refuse the whole page for one of them."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        regular = []
        for tool in page["tools"]:
            try:
                version = str(message.context.protocol_version)
                validate_server_result(message.method, version, {**page, "tools": [tool]})
                regular.append(tool)
            except ValueError:
                if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                    self._odd.append(tool)
        return {**page, "tools": regular}
