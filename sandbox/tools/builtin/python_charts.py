"""A matplotlib back end that keeps what `plt.show()` would have shown."""

import io
from typing import Any

from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg

from sandbox.models import Media

FigureCanvas = FigureCanvasAgg
_shown: list[Media] = []


def show(*_: object, **__: object) -> None:
    try:
        _shown.extend(picture(pyplot.figure(number)) for number in pyplot.get_fignums())
    finally:
        pyplot.close("all")


def take() -> list[Media]:
    """All that was shown, and the figures that are still open, as in a notebook."""
    try:
        show()
        return list(_shown)
    finally:
        _shown.clear()


def discard() -> None:
    pyplot.close("all")
    _shown.clear()


def picture(figure: Any) -> Media:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    pyplot.close(figure)
    return Media(file.getvalue(), "image/png")
