"""What the pictures share: axes, colours, users' text, and the checks of their arguments."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist

from gpupca.backends import HOST, HostArray, MatmulPrecision
from gpupca.data.matrix import Matrix
from gpupca.estimators.pca import PCABase

_STRONG = [colormaps["tab20"](index) for index in range(0, 20, 2) if index != 14]
_PALE = [colormaps["tab20"](index) for index in range(1, 20, 2) if index != 15]
_NAVY, _MOSS = colormaps["tab20b"](0), colormaps["tab20b"](4)
PALETTE = [*_STRONG, _NAVY, *_PALE, _MOSS]  # The greys are left out, since grey means "other".
GREY, INK = (0.66, 0.66, 0.66, 1.0), "#222222"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST = 28  # characters of a name, so that a legend leaves room to draw


def axes_for(ax: Any, size: tuple[float, float] = (6.4, 4.4), is_3d: bool = False) -> Any:
    """Return the caller's axes, or those of a new figure. `is_3d` asks for three dimensions."""
    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
        return figure.add_subplot(projection="3d" if is_3d else None)
    if is_3d != (ax.name == "3d"):
        raise ValueError(
            "Three components need 3-D axes: pass ax=figure.add_subplot(projection='3d')."
            if is_3d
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


def component_indices(components: Any, size: int) -> list[int]:
    chosen = list(components) if np.iterable(components) else [components]
    if not chosen or any(isinstance(c, bool) or not isinstance(c, Integral) for c in chosen):
        raise TypeError(f"components={components!r} are not indices. Pass, say, (0, 1).")
    if not all(0 <= index < size for index in chosen):
        raise ValueError(
            f"components={components!r} is out of range: there are {size}, numbered from 0. "
            "Choose among those, or fit more."
        )
    return [int(index) for index in chosen]


def component_name(index: int, estimator: Any = None) -> str:
    """Return a label such as "PC1 (42.0%)" for index 0, or "RC1 (42.0%)" after a rotation."""
    if not isinstance(estimator, PCABase):
        return f"PC{index + 1}"
    model = estimator.model_
    name, ratio = "PC" if model.rotation is None else "RC", model.of_each_score(model.ratios)[index]
    return f"{name}{index + 1} ({ratio:.1%})" if ratio >= 0.001 else f"{name}{index + 1} (<0.1%)"


def host_block(matrix: Matrix, count: int, slices: Sequence[slice]) -> HostArray:
    """Return these slices of columns of the first `count` rows, side by side in float64."""
    if matrix.rows == 0:
        return np.empty((0, len(slices)))
    with matrix.scope():
        rows = slice(0, min(count, matrix.rows))
        values = np.hstack(
            [
                HOST.asarray(matrix.block(rows, MatmulPrecision.FLOAT64, columns=part))
                for part in slices
            ]
        )
        if not np.isfinite(values).all():
            matrix.check_finite()
    return values
