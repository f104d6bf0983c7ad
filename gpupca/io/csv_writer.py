"""Write scores and kept columns as CSV or TSV.

Arrow's compute functions make the lines, because its CSV writer would put all text in quotes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import Batch

_FORMULA = r"^([\t\r\n]|[\s\pZ\x0b\x1c-\x1f\x85]*[=+\-@])"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_STEP_VALUES = 2**18  # This was chosen to keep the text that is in hand within about 20 MB.


def write_csv(path: Path, separator: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write a header, then the kept columns and the scores of each row."""
    step = max(1, _STEP_VALUES // len(schema.names))
    with path.open("wb") as file:
        header = _text_cells([*schema.keep, *schema.names], separator)
        file.write(_joined(header, separator) + b"\r\n")
        for batch in batches:
            for start in range(0, len(batch.values), step):
                rows = slice(start, start + step)
                kept = [_text_cells(batch.kept[n][rows].tolist(), separator) for n in schema.keep]
                scores = _score_cells(batch.values[rows], separator)
                if batch.missing is not None:
                    # A lone empty cell would be a blank line, which readers skip.
                    empty = separator * (len(schema.names) - 1) or ("" if kept else '""')
                    scores = pc.if_else(batch.missing[rows], empty, scores)
                lines = pc.binary_join_element_wise(*kept, scores, separator)
                file.write(_joined(lines, "\r\n") + b"\r\n")


def _joined(texts: Any, separator: str) -> bytes:
    whole = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(whole, separator)[0].as_buffer())


def _score_cells(values: NDArray[Any], separator: str) -> Any:
    """Return each row's numbers, joined, as the shortest text that reads back as the same value."""
    flat = values.ravel()
    if flat.dtype == np.float16:  # Arrow would print all the digits of a wider type.
        codes, places = np.unique(flat.view(np.uint16), return_inverse=True)
        texts = pa.array(codes.view(np.float16).astype(str)).take(places)
    else:
        texts = pa.array(flat).cast(pa.string())
    starts = np.arange(0, flat.size + 1, values.shape[1], dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(starts, texts), separator)


def _text_cells(values: list[Any], separator: str) -> Any:
    """Return the cells, each behind an apostrophe if a spreadsheet would run it as a formula."""
    texts, matches = pa.array(map(_text, values), pa.string()), pc.match_substring_regex
    is_formula = pc.and_not(matches(texts, _FORMULA), matches(texts, _NUMBER))
    texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(matches(texts, f'["\r\n{separator}]'), quoted, texts)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
