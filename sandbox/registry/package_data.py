"""The files beside a package's code that its tools may read: templates, tables and the like."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sandbox.grants import inside

MOST_FILES = 5_000  # each is a rule for the kernel; the rest need a grant
_LARGEST_SEARCHED = 1_000_000  # bytes

# Modules are granted apart, so that the main script stays out.
_NOT_DATA = re.compile(r"__pycache__|node_modules|.*\.py[co]?")
_HOLDS_KEYS = re.compile(
    r"""\..*|id_(rsa|dsa|ecdsa|ed25519).*|kubeconfig.*|.*\.env(\..*)?|(keys|private)
    |.*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|gpg|tfstate|tfvars)
    |.*(secret|credential|creds|passw|token(?!iz)|(api|private|access).?key|service.?account|adminsdk).*
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TEMPLATE = re.compile(r"[^.].*\.(html?|j2|jinja2?|md|mako|mjml)")  # such as password_reset.html


def find(package: str, writable: Collection[str], secrets: Collection[str]) -> list[str]:
    """What tools write is never among them."""
    files: list[str] = []
    for folder, below, names in os.walk(package):
        is_writable = any(inside(folder, place) for place in writable)
        if is_writable or "pyvenv.cfg" in names or len(files) >= MOST_FILES:
            below.clear()
            continue
        below[:] = sorted(filter(_is_data, below))
        paths = (os.path.join(folder, name) for name in sorted(names) if _is_data(name))
        files += [path for path in paths if path not in writable and _is_clean(path, secrets)]
    return files[:MOST_FILES]


def _is_data(name: str) -> bool:
    holds_keys = _HOLDS_KEYS.fullmatch(name) and not _TEMPLATE.fullmatch(name)
    return not (holds_keys or _NOT_DATA.fullmatch(name))


def _is_clean(path: str, secrets: Collection[str]) -> bool:
    """A second name may be that of a hidden file, and a harmless name may cover a secret."""
    with suppress(OSError):
        if (
            os.path.isfile(path)
            and (status := os.lstat(path)).st_nlink == 1
            and not os.path.islink(path)
        ):
            data = Path(path).read_bytes() if status.st_size <= _LARGEST_SEARCHED else b""
            keys = (b"PRIVATE KEY-----", *map(os.fsencode, secrets))
            return not any(key in data for key in keys)
    return False
