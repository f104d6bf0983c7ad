"""HTML builders that escape every string which they did not make themselves."""

from collections.abc import Collection, Iterable, Sequence
from html import escape


class Markup(str):
    """HTML that is already escaped."""


def void(name: str, /, **attributes: str) -> Markup:
    """Return an opening tag. `class_` is written as class, and `http_equiv` as http-equiv."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    return Markup(f"<{name}{written}>")


def tag(name: str, /, *children: object, **attributes: str) -> Markup:
    inner = "".join(c if isinstance(c, Markup) else escape(str(c)) for c in children)
    end = "\n" if name in ("tr", "li", "dd", "p", "figure", "section") else ""
    return Markup(f"{void(name, **attributes)}{inner}</{name}>{end}")


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    text: Collection[int] = (),
    marked: int | None = None,
) -> Markup:
    """Return a table of numbers, with text in the columns `text` and row `marked` highlighted."""

    def cells(name: str, values: Sequence[object]) -> list[Markup]:
        return [tag(name, cell, class_="text" * (i in text)) for i, cell in enumerate(values)]

    body = [
        tag("tr", *cells("td", row), class_="marked" * (index == marked))
        for index, row in enumerate(rows)
    ]
    head = tag("thead", tag("tr", *cells("th", headings)))
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scrolls")
