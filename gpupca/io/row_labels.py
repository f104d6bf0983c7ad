"""Recognise a table's index of rows by the names that libraries give its columns."""

import re
from collections.abc import Sequence
from itertools import takewhile

# Arrow stores an unnamed pandas index under the first name, and pandas reads it from a CSV under
# the second. Both outlive a rewrite by another library, which may move them.
_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)*")
# DuckDB, Spark and readr number the columns that have no name, as they do a table with no header.
_NUMBERED = re.compile(r"(column|_c)\d+|\.\.\.\d+")
_NUMBERED_FIRST = re.compile(r"column0+|_c0|\.\.\.1")


def label_places(names: Sequence[str]) -> set[int]:
    """Return the positions of the row labels. pandas and R write them first, under no name."""
    unnamed = len(list(takewhile(_UNNAMED.fullmatch, names)))
    if unnamed == len(names):
        return set()
    if _NUMBERED_FIRST.fullmatch(names[0]) and len(names) > 1 and not _NUMBERED.fullmatch(names[1]):
        unnamed = 1
    return {place for place, name in enumerate(names) if place < unnamed or _INDEX.fullmatch(name)}
