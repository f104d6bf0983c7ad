"""HTML in which every string is text, unless these functions made it."""

from collections.abc import Collection, Iterable, Sequence
from html import escape


class Markup(str):
    """HTML that is already escaped."""


def as_markup(*children: object) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else escape(str(c)) for c in children))


def void(name: str, /, **attributes: str) -> Markup:
    """An opening tag. `class_` gives class, and `http_equiv` gives http-equiv."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    return Markup(f"<{name}{written}>")


def tag(name: str, /, *children: object, **attributes: str) -> Markup:
    end = "\n" if name in ("tr", "li", "dd", "p", "figure", "section") else ""
    return Markup(f"{void(name, **attributes)}{as_markup(*children)}</{name}>{end}")


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    text: Collection[int] = (),
    marked: int | None = None,
) -> Markup:
    """Cells are set as numbers, but for the columns in `text`. The row `marked` stands out."""

    def cells(name: str, values: Sequence[object]) -> list[Markup]:
        return [tag(name, cell, class_="text" * (i in text)) for i, cell in enumerate(values)]

    body = [
        tag("tr", *cells("td", row), class_="marked" * (index == marked))
        for index, row in enumerate(rows)
    ]
    head = tag("thead", tag("tr", *cells("th", headings)))
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scrolls")
