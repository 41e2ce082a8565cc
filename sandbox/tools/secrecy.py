"""Recognises a secret that nobody declared, by its variable's name and its shape."""

import os
import re

from sandbox.redaction import PASSWORD_IN_URL

_SURELY = re.compile(r"(API|ACCESS|PRIVATE)_?KEY|SECRET|PASSW(OR)?D|(^|_)PASS$", re.IGNORECASE)
# SORT_KEY and EOS_TOKEN are no secrets, so with these names the value must look like one too.
_PERHAPS = re.compile(r"(^|_)(KEY|TOKEN)$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d|.{20})[\w./+=:~-]+", re.ASCII)
_SHORTEST = 8  # a shorter value would turn up in a pickle by chance


def looks_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST or os.path.exists(value):
        return False
    if _SURELY.search(name) or PASSWORD_IN_URL.search(value[:2000]):
        return True
    return bool(_PERHAPS.search(name) and _RANDOM.fullmatch(value))
