"""Streams that track their rows by id, so that a merge of copies counts a common base once.

Each estimator object numbers its rows under a random name. A copy, pickle, file or fork gets
another name, and on its first batch sets the rows that it came with aside as its base.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from gpupca.backends import HOST, Backend
from gpupca.data.matrix import Matrix
from gpupca.model.stored import stored_stream, stored_summary, stream_from, summary_from
from gpupca.passes.stream import Stream, Summary, merge

IdRange: TypeAlias = tuple[str, int, int]  # (name, start, stop)
Ids: TypeAlias = tuple[IdRange, ...]


def union(ranges: Iterable[IdRange]) -> Ids:
    result: list[IdRange] = []
    for name, start, stop in sorted(ranges):
        if result and result[-1][0] == name and result[-1][2] >= start:
            result[-1] = name, result[-1][1], max(result[-1][2], stop)
        else:
            result.append((name, start, stop))
    return tuple(result)


def _count(ranges: Iterable[IdRange]) -> int:
    return sum(stop - start for _, start, stop in ranges)


@dataclass(frozen=True)
class TrackedStream:
    """The `base` rows, which other models may hold too, and the `own` rows added after them."""

    base: Summary | None = None
    base_ids: Ids = ()
    own: Stream = field(default_factory=Stream)
    own_ids: Ids = ()

    @classmethod
    def of_base(cls, summary: Summary | None, ids: Iterable[IdRange]) -> "TrackedStream":
        return cls(summary and summary.to(HOST), union(ids))

    @property
    def weight(self) -> float:
        return self.own.weight + (self.base.weight if self.base else 0)

    @property
    def count(self) -> int:
        return self.own.count + (self.base.count if self.base else 0)

    def all_rows(self) -> Matrix | None:
        return None if self.base else self.own.all_rows()

    def summary(self, base: bool = True, own: bool = True) -> Summary | None:
        """Return the summary of the chosen parts, or None if they have no rows."""
        return merge(self.own.summary() if own else None, self.base if base else None)

    def owned_by(self, name: str) -> "TrackedStream":
        """Return the stream for `name` to add rows to. Another estimator's rows become its base."""
        if not self.own_ids or name in map(itemgetter(0), self.own_ids):
            return self
        return self.of_base(self.summary(), self.base_ids + self.own_ids)

    def without_base(self) -> "TrackedStream":
        """Return the same rows as own rows, so that a merge refuses any that another also has."""
        if self.base is None:
            return self
        return TrackedStream(
            None, (), Stream.of(self.summary()), union(self.base_ids + self.own_ids)
        )

    def with_own(self, own: Stream, new_ids: IdRange) -> "TrackedStream":
        if own.count == self.own.count:
            return self
        return TrackedStream(self.base, self.base_ids, own, union([*self.own_ids, new_ids]))

    def merged(self, other: "TrackedStream", backend: Backend) -> "TrackedStream":
        """Return the rows of both streams, each once. Own rows are merged on `backend`."""
        ids = [(stream.base_ids, stream.own_ids) for stream in (self, other)]
        # Most merges share no name. They skip the sorting, which grows with every merge.
        names = set(map(itemgetter(0), chain(*ids[0])))
        is_disjoint = names.isdisjoint(map(itemgetter(0), chain(*ids[1])))
        join, chosen = (tuple, [(True, True)] * 2) if is_disjoint else (union, parts_to_add(ids))
        result = TrackedStream()
        for stream, (add_base, add_own) in zip((self, other), chosen, strict=True):
            if add_base:
                base = merge(result.base, stream.base)
                result = replace(
                    result, base=base, base_ids=join(result.base_ids + stream.base_ids)
                )
            if add_own and stream.own.count:
                own = stream.own
                if stream is not self and (summary := own.summary()):
                    own = result.own.with_summary(summary.to(backend))
                result = replace(result, own=own, own_ids=join(result.own_ids + stream.own_ids))
        return result

    def stored(self) -> dict[str, Any]:
        summary, ids = self.summary(), union(self.base_ids + self.own_ids)
        assert summary is not None
        return stored_summary(summary) | {"includes": [":".join(map(str, each)) for each in ids]}

    def pickled(self) -> dict[str, Any]:
        """Unlike a file, keep the two parts apart, so that copies can still be merged."""
        parts = {"base": self.base and stored_summary(self.base), "own": stored_stream(self.own)}
        return parts | {"base_ids": self.base_ids, "own_ids": self.own_ids}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "TrackedStream":
        if "own" in stored:
            base, own = stored["base"] and summary_from(stored["base"]), stream_from(stored["own"])
            return cls(base, stored["base_ids"], own, stored["own_ids"])
        summary, names = summary_from(stored), stored.get("includes", [])
        if names and all(":" in name for name in names):
            parts = (name.split(":") for name in names)
            return cls.of_base(summary, ((name, int(a), int(b)) for name, a, b in parts))
        # Format version 1 has no row numbers, so a digest of the values identifies the rows.
        digest = hashlib.sha256()
        for value in stored_summary(summary).values():
            digest.update(np.asarray(value).tobytes())
        return cls.of_base(summary, ((name, 0, 1) for name in [digest.hexdigest()[:16], *names]))


def parts_to_add(streams: Sequence[tuple[Ids, Ids]]) -> list[tuple[bool, bool]]:
    """Given each stream's (base ids, own ids), return which parts to add to count each row once.

    A stream that has all the rows is taken alone. Otherwise parts go largest first: one whose rows
    are all counted is skipped, and one with only some of its rows counted is refused.
    """
    first_holders: dict[Ids, tuple[int, int]] = {}
    for index, parts in enumerate(streams):
        for place, ids in enumerate(parts):
            first_holders.setdefault(ids, (index, place))
    total = _count(union(chain(*first_holders)))
    for whole, parts in enumerate(streams):
        if _count(chain(*parts)) == total:
            return [(index == whole, index == whole) for index in range(len(streams))]
    chosen, counted = set(), defaultdict[str, list[tuple[int, int]]](list)
    for ids in sorted(first_holders, key=_count, reverse=True):
        overlaps = (min(stop, b) - max(start, a) for n, start, stop in ids for a, b in counted[n])
        common = sum(size for size in overlaps if size > 0)
        if common == _count(ids):
            continue
        if common:
            raise ValueError(
                "The models have some rows in common, mixed with different ones, so those would "
                "be counted twice. Give each copy its own rows after one common start, and join "
                "the copies once, as objects or pickles: a file does not keep that start apart. "
                "With all_reduce, use groups that nest."
            )
        chosen.add(first_holders[ids])
        for name, start, stop in ids:
            counted[name].append((start, stop))
    return [((index, 0) in chosen, (index, 1) in chosen) for index in range(len(streams))]
