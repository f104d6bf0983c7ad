"""Merging the streams of all ranks into one stream, and solving it once."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from gpupca.backends import HOST, Backend
from gpupca.data.options import Options
from gpupca.distributed.copies import HOW_TO_SHARE, TrackedStream, parts_to_add
from gpupca.distributed.ranks import Ranks
from gpupca.model.fitted import Model
from gpupca.moments.stream import Summary, merge
from gpupca.solvers.streamed import solve_summary

Solved: TypeAlias = dict[Options, Model]


def all_reduce(
    ranks: Ranks, stream: TrackedStream, options: Callable[[], Options]
) -> tuple[TrackedStream, Solved]:
    """Return the stream of all ranks' rows, and its model if it has enough rows for one.

    Only the first rank solves, since other threads or devices would round differently.
    """
    # The inherited runs grow with the number of ranks, so they are sent only if they differ.
    digest = hashlib.sha256(repr(stream.inherited_runs).encode()).digest()
    digests, recent = zip(*ranks.gather((digest, stream.recent_runs)), strict=True)
    own_runs = stream.inherited_runs
    inherited = [own_runs] * ranks.size if len(set(digests)) == 1 else ranks.gather(own_runs)
    runs = list(zip(inherited, recent, strict=True))
    chosen = parts_to_add(runs)
    if chosen is None:
        raise ValueError(
            "The ranks have some rows in common, mixed with different ones, so those would be "
            f"counted twice. Reduce over groups that nest. {HOW_TO_SHARE}"
        )

    backend: Backend = HOST  # Merges and solves run where this rank's rows were summarised.

    def own() -> Summary | None:
        nonlocal backend
        summary = stream.summary(*chosen[ranks.rank])
        if summary is None:
            return None
        backend = summary.backend
        return summary.to(HOST)

    def combine(first: Summary | None, second: Summary | None) -> Summary | None:
        both = merge(first and first.to(backend), second)
        return both and both.to(HOST)

    def finish(summary: Summary | None) -> tuple[Summary | None, Solved]:
        solved, wanted = {}, options()
        with suppress(ValueError):  # If there are too few rows, reading a result will say so.
            solved[wanted] = solve_summary(summary and summary.to(backend), wanted)
        return summary, solved

    summary, solved = ranks.reduce(own, combine, finish)
    distinct = {part for parts in runs for part in parts}
    return TrackedStream.of(summary, (run for part in distinct for run in part)), solved
