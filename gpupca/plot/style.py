"""The axes, colours and handling of users' text that all the pictures share."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist

_STRONG = [colormaps["tab20"](index) for index in range(0, 20, 2) if index != 14]
_PALE = [colormaps["tab20"](index) for index in range(1, 20, 2) if index != 15]
_NAVY, _MOSS = colormaps["tab20b"](0), colormaps["tab20b"](4)
PALETTE = [*_STRONG, _NAVY, *_PALE, _MOSS]  # The greys are left out, since grey means "other".
GREY, INK = (0.66, 0.66, 0.66, 1.0), "#222222"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST = 28  # Longer names are shortened. This was chosen so that a legend leaves room to draw.


def axes_for(ax: Any, size: tuple[float, float] = (6.4, 4.4), solid: bool = False) -> Any:
    """Return the caller's axes, or those of a new figure. `solid` asks for three dimensions."""
    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
        return figure.add_subplot(projection="3d" if solid else None)
    if solid != (ax.name == "3d"):
        raise ValueError(
            "Three components need 3-D axes: pass ax=figure.add_subplot(projection='3d')."
            if solid
            else "This picture is flat, but ax is 3-D. Pass plain axes."
        )
    return ax


def printable(text: Any) -> str:
    """Return one short line, without the control characters that SVG and fonts cannot hold."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return line if len(line) <= _LONGEST else f"{line[: _LONGEST - 10]}…{line[-9:]}"


def legend(ax: Any, handles: Sequence[Artist], names: Sequence[str], **options: Any) -> None:
    """Draw a legend of literal names. matplotlib would hide `_a`, and read `$a$` as a formula."""
    box = ax.legend(handles, ["name"] * len(names), frameon=False, fontsize="small", **options)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=printable(name), **LITERAL)
    box.get_title().set(**LITERAL)


def open_frame(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)
