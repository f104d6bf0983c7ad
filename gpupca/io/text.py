"""Text files: their decompression and decoding, and the formats with one record on each line."""

import io
import lzma
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from gpupca.io.shard import ReadOptions, parsing
from gpupca.io.tables import Table

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}  # Arrow lacks xz.
# Blocks of lines grow to the second size, so that a look at the first rows is quick.
_FIRST_CHARACTERS, _BLOCK_CHARACTERS = 2**14, 2**22
_CHARACTERS_PER_FIELD = 2**10  # A parser sets up each field anew for each block.

Lines = dict[int, str]  # by line number, from 1


@contextmanager
def open_text(path: Path, options: ReadOptions) -> Iterator[TextIO]:
    """Open a file that may be compressed, with its line ends as they are."""
    suffix = path.suffix.lower()
    with lzma.open(path) if suffix == ".xz" else path.open("rb") as file:
        stream = pa.CompressedInputStream(file, _CODECS[suffix]) if suffix in _CODECS else file
        try:
            yield io.TextIOWrapper(stream, options.encoding, newline="")
        except UnicodeError as error:
            examples = (options.spell("encoding", name) for name in ("utf-16", "cp1252"))
            raise ValueError(
                f"{path} is not {options.encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
                f"name its encoding, such as {' or '.join(examples)}."
            ) from error
        except (OSError, EOFError, lzma.LZMAError):
            with parsing(path):
                raise


def is_number(cell: str) -> bool:
    """Tell whether text is a number, with a decimal point or a decimal comma."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell  # float() takes the label 2024_01 for 202401.


def parse_or_locate(path: Path, lines: dict[int, Any], parse: Callable[[list[Any]], Any]) -> Any:
    """Return `parse` of the lines. If it raises a ValueError, name the first line at fault."""
    items = list(lines.values())
    with suppress(ValueError):
        return parse(items)

    def error_up_to(last: int) -> ValueError | None:
        try:
            parse(items[: last + 1])
        except ValueError as error:
            return error
        return None

    index = bisect_left(range(len(items) - 1), True, key=lambda last: bool(error_up_to(last)))
    raise ValueError(f"{path}, line {list(lines)[index]}: {error_up_to(index)}.")


class LineTable(Table):
    """A table with a record on each line that is not blank. A format gives `parse`."""

    is_text = True
    header_lines = 0

    @abstractmethod
    def parse(self, lines: list[str], names: list[str]) -> Any:
        """Return a record batch with these columns, or raise a ValueError with the cause."""

    def blocks(self) -> Iterator[Lines]:
        with open_text(self.path, self.options) as file:
            first, size = 1 + len(list(islice(file, self.header_lines))), _FIRST_CHARACTERS
            while lines := file.readlines(size):
                numbered = enumerate((line.rstrip(" \t\r\n") for line in lines), first)
                if block := {number: text for number, text in numbered if text}:
                    yield block
                most = max(_BLOCK_CHARACTERS, _CHARACTERS_PER_FIELD * len(self.fields))
                first, size = first + len(lines), min(16 * size, most)

    def stored_batches(self, names: list[str], size: int) -> Iterator[Any]:
        for block in self.blocks():
            yield parse_or_locate(self.path, block, partial(self.parse, names=names))

    def locate_record(self, record: int) -> str:
        return f"{self.path}, line {next(islice(chain.from_iterable(self.blocks()), record, None))}"
