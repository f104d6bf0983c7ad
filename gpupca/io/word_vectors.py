"""Read word2vec's, fastText's and GloVe's text: a word and its numbers on each line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpupca.io.csv_layout import may_be_header
from gpupca.io.shard import Batch, ReadOptions
from gpupca.io.text import LineTable, is_number


class WordVectors(LineTable):
    """word2vec's and fastText's begin with a line of the counts of words and of numbers."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        head = [re.split("[ \t]", line) for line in next(self.blocks(), {1: "0 0"}).values()]
        self._count, self._width = None, len(head[0]) - 1
        if len(head[0]) == 2 and all(map(str.isdecimal, head[0])):
            self.header_lines, (self._count, self._width) = 1, map(int, head[0])
        elif self._width < 1 or all(is_number(cells[0]) or cells[0] == "#" for cells in head):
            raise ValueError(
                f"{path} does not hold word vectors: a word and its numbers on each line, with "
                "spaces between. If it is a plain table, end its name in .csv or .tsv."
            )
        elif options.header is not False and (options.header or may_be_header(head, options)):
            raise ValueError(
                f"{path} may begin with a header. If it is a table, end its name in .csv or .tsv. "
                f"If it holds word vectors, pass {options.spell('header', False)}."
            )
        schema = pa.schema({"word": pa.string(), "vector": pa.list_(pa.float64(), self._width)})
        self.set_schema(schema, self._count)

    def parse(self, lines: list[str], names: list[str]) -> Any:
        # A word may hold spaces, as ". . ." does in GloVe, so the numbers are counted from the end.
        texts = pc.replace_substring(pa.array(lines), "\t", " ")
        cells = pc.split_pattern(texts, " ", max_splits=self._width, reverse=True)
        words = pc.list_element(cells, 0)
        is_short = pc.min(pc.list_value_length(cells)).as_py() <= self._width
        if is_short or pc.match_substring_regex(words, r" [-+]?\d[\d.e+-]*$").true_count:
            raise ValueError(f"it is not a word and {self._width} numbers. Correct or remove it")
        vectors = pc.list_slice(cells, 1).cast(pa.list_(pa.float64()))
        return pa.record_batch({"word": words, "vector": vectors})

    def read(self) -> Iterator[Batch]:
        count = 0
        for batch in super().read():
            count += len(batch.values)
            yield batch
        if self._count not in (None, count):
            raise ValueError(
                f"{self.path} has {count} words, but its first line says {self._count}."
            )
