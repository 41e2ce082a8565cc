"""What to say when an optional part is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


def advice(subject: str, extra: str) -> str:
    return f'{subject} needs the `{extra}` extra: pip install "PATH_OF_THE_CLONE[{extra}]"'


@contextmanager
def needed(extra: str) -> Iterator[None]:
    """Around an adapter's imports. On PyPI, the missing module's name may be another project's."""
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note(advice("This adapter", extra))
        raise
