"""Rows that several processes hold at once, kept apart so that a reduction counts them once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gpupca.backends import HOST
from gpupca.core.matrix import Matrix
from gpupca.core.stored import stored_summary, summary_from
from gpupca.core.stream import Stream, Summary, merge


@dataclass(frozen=True)
class Lineage:
    """The name of some shared rows, and the names of all the shared rows among them."""

    name: str
    includes: frozenset[str]

    @classmethod
    def of(cls, name: str, parents: Sequence["Lineage"] = ()) -> "Lineage":
        return cls(name, frozenset([name]).union(*(parent.includes for parent in parents)))


@dataclass(frozen=True)
class SharedStream:
    """A stream that began with rows that others may have too: from `all_reduce`, or a file."""

    shared: Summary  # on the host
    lineage: Lineage
    own: Stream = field(default_factory=Stream)

    @property
    def weight(self) -> float:
        return self.shared.weight + self.own.weight

    @property
    def count(self) -> int:
        return self.shared.count + self.own.count

    def with_batch(self, matrix: Matrix) -> "SharedStream":
        return replace(self, own=self.own.with_batch(matrix))

    def with_summary(self, summary: Summary | None) -> "SharedStream":
        return replace(self, own=self.own.with_summary(summary))

    def all_rows(self) -> None:
        return None

    def summary(self) -> Summary:
        own = self.own.summary()
        return self.shared if own is None else merge(own, self.shared)


AnyStream: TypeAlias = Stream | SharedStream


def own_rows(stream: AnyStream) -> Stream:
    return stream.own if isinstance(stream, SharedStream) else stream


def with_shared_rows(stream: AnyStream, other: AnyStream) -> AnyStream:
    """`stream` with the other's shared rows added, which stay known as shared."""
    if not isinstance(other, SharedStream):
        return stream
    if not isinstance(stream, SharedStream):
        return replace(other, own=stream)
    parents = stream.lineage, other.lineage
    name = _digest(*sorted(parent.name.encode() for parent in parents))
    shared = merge(stream.shared, other.shared).to(HOST)
    return SharedStream(shared, Lineage.of(name, parents), stream.own)


def contributors(lineages: Sequence[Lineage | None]) -> list[int]:
    """The ranks whose shared rows, taken together, hold each shared row once."""
    chosen: dict[int, Lineage] = {}
    held = {rank: lineage for rank, lineage in enumerate(lineages) if lineage is not None}
    for rank, lineage in sorted(held.items(), key=lambda item: -len(item[1].includes)):
        if any(lineage.name in taken.includes for taken in chosen.values()):
            continue
        for other, taken in chosen.items():
            if lineage.includes & taken.includes:
                raise ValueError(
                    f"Ranks {other} and {rank} have some rows in common from an earlier all_reduce "
                    "or a file, mixed with different ones, so those would be counted twice. Reduce "
                    "over groups that nest, and resume all ranks from one file that was saved "
                    "right after all_reduce."
                )
        chosen[rank] = lineage
    return sorted(chosen)


def stored_lineage(stream: AnyStream) -> dict[str, Any]:
    return {"includes": sorted(stream.lineage.includes)} if isinstance(stream, SharedStream) else {}


def stream_from(stored: dict[str, Any]) -> SharedStream:
    """Any number of ranks may load one file, so its rows are named by their values."""
    summary = summary_from(stored)
    values = stored_summary(summary).values()
    name = _digest(*(np.asarray(value).tobytes() for value in values))
    return SharedStream(summary, Lineage(name, frozenset([name, *stored.get("includes", ())])))


def _digest(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
