"""The colour of each row, chosen by its label, and the legend or colour bar that explains it."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D

from gpupca.backends import HOST, HostArray
from gpupca.data.inputs import is_array
from gpupca.plot.style import GREY, LITERAL, PALETTE, legend, printable

MISSING = "(no label)"
_ABSENT = {"", "None", "nan", "<NA>", "NaT"}  # Table libraries print a missing value in these ways.


@dataclass(frozen=True)
class Colouring:
    colours: HostArray  # (n, 3), RGB
    classes: dict[str, Any]  # This maps each name in the legend to its colour.
    scale: ScalarMappable | None = None

    @classmethod
    def of(cls, labels: Any, rows: int) -> "Colouring":
        """Colour text and a few distinct whole numbers as classes, and other numbers by a scale."""
        if labels is None:
            return cls(np.broadcast_to(PALETTE[0][:3], (rows, 3)), {})
        values = np.asarray(HOST.put(labels) if is_array(labels) else labels).reshape(-1)
        if len(values) != rows:
            raise ValueError(f"There are {len(values)} labels for {rows} rows. Pass one a row.")
        if values.dtype.kind == "O":  # Numbers with missing values arrive as objects.
            present = (value for value in values if _name(value) != MISSING)
            if all(isinstance(value, Real) and not isinstance(value, bool) for value in present):
                values = np.array([v if isinstance(v, Real) else np.nan for v in values])
        if values.dtype.kind in "fV":
            values = values.astype(np.float64)
        if values.dtype.kind not in "fiu":
            return cls._of_classes(values.tolist())
        finite = np.unique(values[np.isfinite(values)])
        if len(finite) <= len(PALETTE) and not (finite % 1).any():
            names = {value: int(value) for value in finite.tolist()}
            return cls._of_classes([names.get(value) for value in values.tolist()])
        scale = ScalarMappable(Normalize(float(finite[0]), float(finite[-1])), "viridis")
        colours = scale.to_rgba(values.astype(np.float64))[:, :3]
        colours[~np.isfinite(values)] = GREY[:3]
        return cls(colours, {}, scale)

    @classmethod
    def _of_classes(cls, labels: list[Any]) -> "Colouring":
        """Give the commonest classes their own colours, and make the rest grey."""
        codes: dict[str, int] = {}
        rows = np.array([codes.setdefault(_name(label), len(codes)) for label in labels])
        counts = np.bincount(rows)
        named = sorted(set(codes) - {MISSING}, key=lambda name: (-counts[codes[name]], name))
        shown = sorted(named[: len(PALETTE)], key=_natural_order)
        classes = dict(zip(shown, PALETTE, strict=False))
        table = np.array([classes.get(name, GREY)[:3] for name in codes])
        rest = [f"{len(named) - len(shown):,} others"] if len(named) > len(shown) else []
        if grey := ", ".join(rest + [MISSING] * (MISSING in codes)):
            classes[grey] = GREY
        return cls(table[rows], classes)

    def add_key(self, ax: Any, title: str | None) -> None:
        """Draw the legend or colour bar beside the axes, where it hides no point."""
        title = title and printable(title)
        solid = ax.name == "3d"
        if self.scale is not None:
            bar = ax.figure.colorbar(self.scale, ax=ax, shrink=0.8, pad=0.12 if solid else 0.03)
            bar.set_label(title or "", **LITERAL)
        elif self.classes:
            dots = [Line2D([], [], marker="o", ls="", color=c) for c in self.classes.values()]
            place = {"loc": "upper left", "bbox_to_anchor": (1.1 if solid else 1, 1)}
            spacing = {"alignment": "left", "handletextpad": 0.1, "labelspacing": 0.3}
            legend(ax, dots, list(self.classes), title=title, **place, **spacing)


def _name(label: Any) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str):
        return label or MISSING
    return MISSING if str(label) in _ABSENT else str(label)


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts "layer 2" before "layer 10"."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) * (index % 2), part) for index, part in enumerate(parts)]
