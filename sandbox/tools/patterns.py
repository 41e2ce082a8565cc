"""JSON Schema's `pattern`, with one deadline for all the matching of a call."""

import re
import threading
import time

from sandbox.models import Json

SECONDS = 0.25

# Escapes and character classes are matched so that a "$" inside them is left alone.
_DOLLAR = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*\])|\$", re.DOTALL)


class Clock(threading.local):
    """What is left of this thread's time for patterns."""

    left = SECONDS
    overrun: str | None = None  # the pattern that used it up

    def reset(self) -> None:
        self.left, self.overrun = SECONDS, None


clock = Clock()


class Pattern:
    def __init__(self, parent_schema: Json, value: str, schema_path: Json) -> None:
        import regex

        self.source = value
        # As in ECMA-262: "$" does not match before a last newline, and \d and \w are ASCII.
        strict = _DOLLAR.sub(lambda match: match[1] or r"\Z", value)
        self.compiled = regex.compile(strict, regex.UNICODE if r"\p{" in value else regex.ASCII)

    def validate(self, instance: Json) -> None:
        if isinstance(instance, str) and not self._matches(instance):
            raise ValueError(f"expected text that matches {self.source}")

    def _matches(self, text: str) -> bool:
        if clock.overrun:
            return False
        started = time.thread_time()
        try:
            return bool(self.compiled.search(text, timeout=max(clock.left, 1e-6)))
        except TimeoutError, MemoryError:
            clock.overrun = self.source
            return False
        finally:
            clock.left -= time.thread_time() - started
            if clock.left <= 0:
                clock.overrun = self.source
