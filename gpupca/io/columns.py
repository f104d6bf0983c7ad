"""Choose the data and the kept columns once, from the schemas of all the tables."""

import re
from collections import defaultdict
from collections.abc import Collection

import pyarrow as pa

from gpupca.data.arrow import number_dtype, vector_dtype
from gpupca.data.warning import warn_user
from gpupca.io.shard import ALL_OTHERS, ReadOptions, listing
from gpupca.io.tables import Table

# As str() shows them: bytes, a list of numbers in brackets of any kind, or three bare numbers
_MAY_BE_VECTOR = re.compile(r"""^b['"]|[\[({]\s*'?-?[\d.e-]+'?[,\s]|^([\d.e+-]+[,;|\s]+){2}-?\d""")


def choose_columns(files: list[Table], keys: Collection[str], options: ReadOptions) -> list[str]:
    """Select the one column of vectors, or else all but an index and the `keys`. Return notes."""
    tables, spell = [table for table in files if not table.is_empty] or files, options.spell
    types: dict[str, dict[pa.DataType, Table]] = defaultdict(dict)  # with a table of each type
    for table in tables:
        table.check_names([] if table.is_empty else [*options.column, options.mask])
        for name, kind in table.fields.items():
            types[name].setdefault(kind, table)
    named, keeps_all = {*options.not_data, *keys}, ALL_OTHERS in options.keep
    data = list(options.column) or [name for name in types if name not in named]
    vectors = [name for name in data if any(vector_dtype(kind) is not None for kind in types[name])]
    if len(vectors) > 1 or (vectors and len(options.column) > 1):
        held = f"{tables[0].path} holds {listing(options.column or vectors)}"
        raise ValueError(f"{held}. Pick one list column with {spell('column')}.")
    index = set() if vectors or options.column else {n for table in tables for n in table.index}
    data = vectors or [name for name in data if name not in index]
    if not vectors and not tables[0].is_empty:
        data = _numbers({name: types[name] for name in data}, options)
    for table in tables:
        if not table.is_empty and (absent := [name for name in data if name not in table.fields]):
            lack = f"{table.path} lacks the columns {listing(absent)}, which other files have"
            raise ValueError(f"{lack}. Leave out the file, or those columns with {spell('drop')}.")
    roots = {name.split(".")[0] for name in set(data).difference(tables[0].stored_names)}
    taken = {*data, *roots, *options.drop}
    keep = [name for name in types if name in options.keep or (keeps_all and name not in taken)]
    for table in files:
        table.select(data, bool(vectors), keep)
    taken |= {*keep, *named}
    if (labels := sorted(index - taken)) and not options.is_command:
        warn_user(f"Left out the row labels {listing(labels)}. Name them in keep= or drop=.")
    unused = [name for name in types if name not in taken]
    return [f"not used: {listing(unused)}"] if unused and not tables[0].is_empty else []


def _numbers(types: dict[str, dict[pa.DataType, Table]], options: ReadOptions) -> list[str]:
    """Return the columns of numbers. Any other is refused, unless it is a label that "*" keeps."""
    spell, others = options.spell, {}
    for name, kinds in types.items():
        for kind, table in kinds.items():
            if number_dtype(kind) is None and (kind != pa.null() or len(kinds) == 1):
                others[name] = table
    numbers = [name for name in types if name not in others]
    for name, table in others.items():
        first = None if table.fields[name] == pa.null() else table.first_value(name)
        text = str(first[0].as_py()) if first else ""
        held = f"{table.path}, column {name!r} holds {repr(text[:60]) if first else 'no values'}"
        if ALL_OTHERS not in options.keep or options.column:
            rest = f", and likewise for {listing(list(others)[1:])}" if len(others) > 1 else ""
            is_nested = any(pa.types.is_nested(others[other].fields[other]) for other in others)
            path = f" For vectors inside a column, give {spell('column')} their dotted path."
            raise ValueError(
                f"{held} where numbers are expected. Pass {spell('keep', name)} to carry it along "
                f"or {spell('drop', name)} to leave it out{rest}.{path if is_nested else ''}"
            )
        if first and (len(numbers) == 1 or _MAY_BE_VECTOR.search(text)):
            raise ValueError(
                f"{held}, which may be the data, and {listing(numbers, 4)} only ids. Save vectors "
                f"as lists, name the data with {spell('column')}, or add {spell('keep', name)}."
            )
    if not numbers:
        raise ValueError(f"No column of numbers is left to read. Name one with {spell('column')}.")
    return numbers
