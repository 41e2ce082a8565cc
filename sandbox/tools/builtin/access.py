"""Lets a model ask for a host. The gate opens it for the run once this call is in the log."""


def request_access(host: str, reason: str) -> str:
    """Ask the user to let commands and code connect to one host, for the rest of this run.

    Args:
        host: One name with no scheme or path, such as "pypi.org" or "example.com:8443".
        reason: Why it is needed, for the user to read.
    """
    return f"{host} is now open to new commands and code in this run. A Python session starts anew."
