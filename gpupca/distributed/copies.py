"""Streams that know which rows they hold, so that rows which copies share are counted once.

Each estimator numbers the rows that it is given, under a random name. A copy has another name,
whether it came from `copy`, a pickle, a file or a fork. When it takes its first batch, it sets the
rows that it inherited apart, so that a merge can take its new rows without them.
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
from gpupca.model.stored import stored_summary, summary_from
from gpupca.moments.stream import Stream, Summary, merge

# Each run is the name of the estimator that was given the rows, and the range of their numbers.
Run: TypeAlias = tuple[str, int, int]
Runs: TypeAlias = tuple[Run, ...]


def joined(runs: Iterable[Run]) -> Runs:
    """Return the same rows in the fewest runs, each row once."""
    result: list[Run] = []
    for name, start, stop in sorted(runs):
        if result and result[-1][0] == name and result[-1][2] >= start:
            result[-1] = name, result[-1][1], max(result[-1][2], stop)
        else:
            result.append((name, start, stop))
    return tuple(result)


def _length(runs: Runs) -> int:
    return sum(stop - start for _, start, stop in runs)


@dataclass(frozen=True)
class TrackedStream:
    """The rows that a model inherited, and those that came after."""

    inherited: Summary | None = None
    inherited_runs: Runs = ()
    recent: Stream = field(default_factory=Stream)
    recent_runs: Runs = ()

    @classmethod
    def of(cls, summary: Summary | None, runs: Iterable[Run]) -> "TrackedStream":
        """Return a stream of inherited rows, which other models may hold too."""
        return cls(summary and summary.to(HOST), joined(runs))

    @property
    def weight(self) -> float:
        return self.recent.weight + (self.inherited.weight if self.inherited else 0)

    @property
    def count(self) -> int:
        return self.recent.count + (self.inherited.count if self.inherited else 0)

    @property
    def runs(self) -> tuple[Runs, Runs]:
        return self.inherited_runs, self.recent_runs

    def all_rows(self) -> Matrix | None:
        return None if self.inherited else self.recent.all_rows()

    def summary(self, inherited: bool = True, recent: bool = True) -> Summary | None:
        """Return the summary of the chosen parts, or None if they have no rows."""
        own = self.recent.summary() if recent else None
        return merge(own, self.inherited if inherited else None)

    def ready_for(self, name: str) -> "TrackedStream":
        """Return the stream to which `name` adds rows. Any other's rows become inherited."""
        if not self.recent_runs or any(name == own for own, _, _ in self.recent_runs):
            return self
        return self.of(self.summary(), self.inherited_runs + self.recent_runs)

    def advanced(self, recent: Stream, run: Run) -> "TrackedStream":
        """Return the stream with these recent rows, of which `run` numbers the new ones."""
        if recent.count == self.recent.count:
            return self
        return replace(self, recent=recent, recent_runs=joined([*self.recent_runs, run]))

    def merged(self, other: "TrackedStream", backend: Backend) -> "TrackedStream":
        """Return the rows of both streams, each once. New rows are merged on `backend`."""
        names = set(map(itemgetter(0), chain(*self.runs)))
        # Most merges share no rows, and those must stay quick however many have gone before.
        are_strangers = names.isdisjoint(map(itemgetter(0), chain(*other.runs)))
        join = tuple if are_strangers else joined
        chosen = [(True, True)] * 2 if are_strangers else parts_to_add([self.runs, other.runs])
        if chosen is None:
            raise ValueError(
                "The two models have some rows in common, mixed with different ones, so those "
                f"would be counted twice. {HOW_TO_SHARE}"
            )
        result = TrackedStream()
        for stream, (inherited, recent) in zip((self, other), chosen, strict=True):
            if inherited:
                summary = merge(result.inherited, stream.inherited)
                runs = join(result.inherited_runs + stream.inherited_runs)
                result = replace(result, inherited=summary, inherited_runs=runs)
            if recent and stream.recent.count:
                rows = stream.recent
                if stream is not self and (summary := rows.summary()):
                    rows = result.recent.with_summary(summary.to(backend))
                runs = join(result.recent_runs + stream.recent_runs)
                result = replace(result, recent=rows, recent_runs=runs)
        return result

    def stored(self) -> dict[str, Any]:
        summary, runs = self.summary(), joined(self.inherited_runs + self.recent_runs)
        assert summary is not None
        return stored_summary(summary) | {"includes": [":".join(map(str, run)) for run in runs]}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "TrackedStream":
        summary, names = summary_from(stored), stored.get("includes", [])
        if names and all(":" in name for name in names):
            parts = (name.split(":") for name in names)
            return cls.of(summary, ((name, int(start), int(stop)) for name, start, stop in parts))
        # A file with bare names does not number its rows, so they are named by their values.
        digest = hashlib.sha256()
        for value in stored_summary(summary).values():
            digest.update(np.asarray(value).tobytes())
        return cls.of(summary, ((name, 0, 1) for name in [digest.hexdigest()[:16], *names]))


HOW_TO_SHARE = (
    "Give each copy its own rows after one common start, and join the copies once, as objects or "
    "pickles. A file keeps no record of where its rows began to differ from its copies'."
)


def parts_to_add(streams: Sequence[tuple[Runs, Runs]]) -> list[tuple[bool, bool]] | None:
    """Return whether to add each stream's inherited and recent rows, to count each row once.

    The result is None if no such choice is found.
    """
    parts: dict[Runs, tuple[int, int]] = {}  # Each distinct part has its first stream and place.
    for index, stream in enumerate(streams):
        for place, runs in enumerate(stream):
            parts.setdefault(runs, (index, place))
    parts.pop((), None)
    wanted = _length(joined(run for runs in parts for run in runs))
    sizes = {runs: _length(runs) for runs in parts}
    totals = [sum(sizes.get(runs, 0) for runs in stream) for stream in streams]
    # Large parts go first, as they may hold smaller ones. If that misses rows, large streams do.
    for size_of in (sizes.__getitem__, lambda runs: totals[parts[runs][0]]):
        taken = _without_overlap(sorted(parts, key=size_of, reverse=True))
        if sum(sizes[runs] for runs in taken) == wanted:
            chosen = {parts[runs] for runs in taken}
            return [((index, 0) in chosen, (index, 1) in chosen) for index in range(len(streams))]
    return None


def _without_overlap(parts: Iterable[Runs]) -> list[Runs]:
    """Return each part that has no row in common with those taken before it."""
    taken, ranges = [], defaultdict[str, list[tuple[int, int]]](list)
    for runs in parts:
        if not any(a < stop and start < b for name, start, stop in runs for a, b in ranges[name]):
            taken.append(runs)
            for name, start, stop in runs:
                ranges[name].append((start, stop))
    return taken
