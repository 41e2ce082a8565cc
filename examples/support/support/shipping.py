import httpx
from agents import function_tool

from .settings import settings

client = httpx.AsyncClient(
    base_url=settings.shipping_url, params={"key": settings.shipping_api_key}
)


@function_tool
async def track_parcel(number: str) -> str:
    """Say where a parcel is.

    Args:
        number: The tracking number.
    """
    response = await client.get("/track", params={"number": number})
    return response.raise_for_status().json()["status"]
