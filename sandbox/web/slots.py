"""Bounds how many requests of one kind are under way."""

from sandbox.web.problems import Problem


class Slots:
    """Used only on the event loop's thread. Nothing queues: the rest is refused at once."""

    def __init__(self, most: int, what: str) -> None:
        self._most = most
        self._what = what
        self._taken = 0

    def __enter__(self) -> None:
        if self._taken >= self._most:
            raise Problem(
                503,
                f"The server is at its limit of {self._most} {self._what}."
                " Repeat this request in a moment.",
            )
        self._taken += 1

    def __exit__(self, *exception: object) -> None:
        self._taken -= 1
