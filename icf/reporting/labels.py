"""Series names as plot labels: shortened, in a font that has their glyphs, and never parsed as mathtext."""

import unicodedata
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.ft2font import FT2Font

from icf.core.notes import emit_note


def prepare_label(name: object, width: int) -> tuple[str, dict[str, Any]]:
    """Return text about `width` Latin characters wide, and the properties to draw it with."""
    text = _shorten_text(" ".join(str(name).split()), width)
    default_font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    families = {
        character: _find_font_family(character) for character in text if not default_font.get_char_index(ord(character))
    }
    if None in families.values():
        emit_note(
            "No installed font has the characters of some names, so the plot shows their Unicode code points. "
            "Install a font such as Noto Sans CJK."
        )
        text = _shorten_text("".join(c if families.get(c, True) else f"[{ord(c):X}]" for c in text), width)
    fallbacks = dict.fromkeys(family for family in families.values() if family)
    return text, {"family": [*rcParams["font.family"], *fallbacks], "parse_math": False}


def _shorten_text(text: str, width: int) -> str:
    """Elide the middle, since names with a common prefix differ at their ends."""
    widths = [2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text]
    if sum(widths) <= width:
        return text
    head = sum(total <= 0.6 * width for total in accumulate(widths))
    tail = sum(total < 0.4 * width for total in accumulate(reversed(widths)))
    return f"{text[:head]}…{text[len(text) - tail :]}"


@cache
def _find_font_family(character: str) -> str | None:
    for path in _list_installed_fonts():
        # Some files are corrupt, and some hold only bitmaps.
        with suppress(OSError, RuntimeError):
            font = FT2Font(path)
            if font.get_char_index(ord(character)) and "lastresort" not in font.family_name.replace(" ", "").lower():
                font_manager.fontManager.addfont(path)
                return font.family_name
    return None


@cache
def _list_installed_fonts() -> list[str]:
    """Plain sans-serif faces first. Matplotlib's own list misses fonts that were installed after it."""
    return sorted(font_manager.findSystemFonts(), key=lambda path: ("Sans" not in path, "Regular" not in path, path))
