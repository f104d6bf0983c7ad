"""Parse a text column of vectors, such as [0.1,0.2], {0.1,0.2} or NumPy's [0.1 0.2]."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpupca.io.csv_layout import MISSING


def parse_vectors(cells: Any, width: int) -> NDArray[np.float64]:
    """Return an Arrow array of text as rows of `width` numbers, with NaN for what is missing."""
    cells = pc.ascii_trim_whitespace(cells)
    present = pc.invert(pc.is_in(cells, pa.array(MISSING)))
    values = np.full((len(cells), width), np.nan)
    if present.true_count:
        values[present.to_numpy(zero_copy_only=False)] = _numbers(cells.filter(present), width)
    return values


def _numbers(cells: Any, width: int) -> NDArray[np.float64]:
    square = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))
    curly = pc.and_(pc.starts_with(cells, "{"), pc.ends_with(cells, "}"))
    if pc.or_(square, curly).false_count:
        raise ValueError("it is not in brackets")
    cells = pc.ascii_trim_whitespace(
        pc.binary_slice(cells.view(pa.binary()), 1, -1).view(pa.string())
    )
    if pc.starts_with(cells, "np.").true_count:  # NumPy 2 prints list(array) in this way.
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(|\)", "")
    has_commas = pc.match_substring(cells, ",").true_count
    lists = pc.split_pattern(cells, ",") if has_commas else pc.ascii_split_whitespace(cells)
    lengths = pc.list_value_length(lists).to_numpy()
    if (wrong := lengths[lengths != width]).size:
        raise ValueError(f"it has {wrong[0]} values, where the first vector has {width}")
    words = pc.ascii_trim_whitespace(lists.flatten())
    try:
        numbers = words.cast(pa.float64())
    except pa.ArrowInvalid:  # Looking for missing values first would slow every sound file.
        words = pc.if_else(pc.is_in(words, pa.array(MISSING[1:])), "nan", words)
        numbers = words.cast(pa.float64())
    return np.asarray(numbers).reshape(-1, width)


def vector_fault(cell: str, width: int, may_be_missing: bool) -> str | None:
    """Return the end of a sentence that says what is wrong with a cell, if anything is."""
    holds = f"holds {cell[:40]!r}{'...' * (len(cell) > 40)}"
    if "..." in cell:
        return (
            f"{holds}, which NumPy shortened with '...', so most of its values are not in the "
            "file. Write the vectors again as lists (array.tolist()), or as Parquet."
        )
    try:
        values = parse_vectors(pa.array([cell]), width)
    except ValueError as error:
        return f"{holds}, which is not a vector of {width} numbers: {error}. Correct that row."
    if np.isinf(values).any() or (np.isnan(values).any() and not may_be_missing):
        return f"{holds}, in which a value is missing or infinite. Remove the row or fill it in."
    return None
