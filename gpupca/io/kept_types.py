"""Give each kept column one Arrow type for all the files, so that every output has one schema."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.io.shard import Shard


def common_types(shards: Sequence[Shard], names: Sequence[str]) -> dict[str, Any]:
    """Return a type for each of these kept columns, or refuse one that has no common type."""
    stored = {shard: shard.kept_types() for shard in shards}
    from_text = [shard.kept_text_dtypes() for shard in shards] if names else []
    types = {}
    for name in names:
        typed = {shard: own[name] for shard, own in stored.items() if name in own}
        texts = {dtypes[name] for dtypes in from_text if name in dtypes}
        texts |= {_key_dtype(shard, name) for shard in shards if name not in shard.keep} - {None}
        types[name] = _common_type(name, typed, texts)
    return types


def _key_dtype(shard: Shard, name: str) -> Any:
    """Return int64 for a partition's value if that prints as the same text, so that 007 stays."""
    if (text := dict(shard.options.partition).get(name)) is None:
        return None
    digits = text.removeprefix("-")
    is_integer = digits.isdecimal() and len(digits) < 19 and str(int(text)) == text
    return np.dtype(np.int64 if is_integer else object)


def _common_type(name: str, typed: dict[Shard, Any], texts: set[Any]) -> Any:
    """`texts` has the dtypes that hold the column exactly in each file that stores it as text."""
    if len(set(typed.values())) + bool(texts) > 1:
        # Writers give a column with no values whatever type they like.
        typed = {shard: kind for shard, kind in typed.items() if _has_value(shard, name)}
    kinds = list(typed.values())
    if len(kinds) > 1:  # Files with few categories each may have many between them.
        kinds = [_with_wide_codes(kind) for kind in kinds]
    attempts = [[pa.string()] if texts else []]
    if len(texts) == 1 and np.dtype(object) not in texts:
        attempts.insert(0, [pa.from_numpy_dtype(*texts)])
    for own in (
        kinds,
        [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds],
    ):
        for text in attempts:
            if (common := unified([*own, *text])) is not None:
                return common
    holders = {str(kind): shard.path for shard, kind in reversed(typed.items())}
    found = [f"{kind} in {path}" for kind, path in reversed(holders.items())]
    found += ["text in another file"] if texts else []
    raise KeptTypeError(
        f"The kept column {name!r} is {' and '.join(found)}. Give it one type, or write a file "
        "for each shard with -o FOLDER/."
    )


class KeptTypeError(ValueError):
    """A kept column has types in different files that no one type holds."""


def unified(kinds: Iterable[Any]) -> Any:
    """Return the type to which Arrow promotes all of these, or None if there is none."""
    distinct = dict.fromkeys([pa.null(), *kinds])
    if pa.uint64() in distinct:  # Writers infer int64 for hashes that happen to lack the top bit.
        distinct.pop(pa.int64(), None)
    schemas = [pa.schema({"": kind}) for kind in distinct]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _with_wide_codes(kind: Any) -> Any:
    if not pa.types.is_dictionary(kind):
        return kind
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)


def _has_value(shard: Shard, name: str) -> bool:
    return any(pa.array(b.kept[name]).null_count < len(b.values) for b in shard.batches())
