from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from sandbox.text import did_you_mean


def get_current_time(timezone: str | None = None) -> dict[str, str]:
    """Get the current date, time and weekday.

    Args:
        timezone: An IANA time zone, such as Europe/Oslo or Asia/Shanghai. Leave it out for the
            user's own.
    """
    try:
        now = datetime.now(ZoneInfo(timezone)) if timezone else datetime.now().astimezone()
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(
            f"{str(timezone)[:100]!r} is not an IANA time zone, such as Europe/Oslo."
            + did_you_mean(str(timezone), available_timezones())
        ) from None
    return {
        "time": now.isoformat(timespec="seconds"),
        "weekday": now.strftime("%A"),
        "timezone": timezone or now.strftime("%Z"),
    }


def warm_up() -> object:
    return get_current_time()
