"""Text and names as people really save them."""

import codecs
import os
from contextlib import suppress
from difflib import get_close_matches
from unicodedata import normalize

from sandbox.tools.builtin.setup import Setup

UTF_8 = "utf-8"


def encoding_of(data: bytes, path: str, *, is_whole: bool = True) -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in codecs.utf_8_decode(data, "strict", is_whole)[0]:
            return UTF_8
    from charset_normalizer import from_bytes

    # The start of a file is cut at a line, so that no character is cut in two.
    whole_lines = data if is_whole or b"\0" in data else data[: data.rfind(b"\n") + 1] or data
    if (guess := from_bytes(whole_lines).best()) is None:
        raise ValueError(f"{path!r} is not text.")
    # Python writes these two with the machine's byte order, unless it is told the file's.
    is_big_endian = data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    return codecs.lookup(guess.encoding + "_be" * is_big_endian).name


def readable_name(name: str) -> str:
    """Bytes that are not UTF-8 are spelled out, as in caf\\xe9."""
    return os.fsencode(name).decode(errors="backslashreplace")


def as_saved(workdir: str, path: str) -> str:
    """The spelling that `path` has on disk, where it looks the same but a model cannot type it.

    macOS saves "é" as two characters, and puts a narrow space in the names of screenshots. Only
    the plain spelling leads to an odd one, so an odd spelling gets no path past a rule.
    """
    folder, name = os.path.split(path.rstrip(os.sep))
    if not name or os.path.lexists(os.path.join(workdir, path)):
        return path
    folder = as_saved(workdir, folder)
    alike = [
        saved
        for saved in _names(os.path.join(workdir, folder))
        if name in (normalize(form, readable_name(saved)) for form in ("NFC", "NFKC"))
    ]
    return os.path.join(folder, alike[0] if len(alike) == 1 else name)


def near_name(setup: Setup, path: str) -> str:
    """A sentence that suggests a name like that of the first missing part of `path`."""
    folder, name = os.path.split(path.rstrip(os.sep))
    place = os.path.realpath(os.path.join(setup.workdir, folder))
    if folder and folder != path and not os.path.lexists(place):
        return near_name(setup, folder)
    names = (saved for saved in _names(place) if setup.files.can_read(os.path.join(place, saved)))
    by_folded = {saved.casefold(): saved for saved in map(readable_name, names)}
    close = get_close_matches(name.casefold()[:255], by_folded, n=1)
    return f" Did you mean {os.path.join(folder, by_folded[close[0]])!r}?" if close else ""


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
