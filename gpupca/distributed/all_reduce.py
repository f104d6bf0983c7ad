"""One stream, and one model of it, from the streams of all ranks."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from gpupca.backends import HOST, Backend
from gpupca.core.model import Model
from gpupca.core.options import Options
from gpupca.core.stream import Summary, merge
from gpupca.distributed.ranks import Ranks
from gpupca.distributed.shared import AnyStream, Lineage, SharedStream, contributors, own_rows
from gpupca.solvers.streamed import solve_summary

Solved: TypeAlias = dict[Options, Model]


def all_reduce(
    ranks: Ranks, stream: AnyStream, options: Callable[[], Options]
) -> tuple[AnyStream, Solved]:
    """The root alone solves, since other threads or devices would round differently."""
    lineages = _lineages(ranks, stream.lineage if isinstance(stream, SharedStream) else None)
    sends_shared = ranks.rank in contributors(lineages)

    backend: Backend = HOST  # merges and solves run where this rank's rows were summarised

    def own() -> Summary | None:
        nonlocal backend
        summary = (stream if sends_shared else own_rows(stream)).summary()
        if summary is None:
            return None
        backend = summary.backend
        return summary.to(HOST)

    def combine(first: Summary | None, second: Summary | None) -> Summary | None:
        if first is None or second is None:
            return first or second
        return merge(first.to(backend), second).to(HOST)

    def finish(summary: Summary | None) -> tuple[Summary | None, str, Solved]:
        solved, wanted = {}, options()
        with suppress(ValueError):  # too few rows so far: reading a result will say so
            solved[wanted] = solve_summary(summary and summary.to(backend), wanted)
        return summary, secrets.token_hex(8), solved

    summary, name, solved = ranks.reduce(own, combine, finish)
    if summary is None:
        return stream, {}
    parents = {lineage.name: lineage for lineage in lineages if lineage is not None}
    return SharedStream(summary, Lineage.of(name, list(parents.values()))), solved


def _lineages(ranks: Ranks, own: Lineage | None) -> list[Lineage | None]:
    """A lineage grows with every reduction, so it is sent only when the ranks' differ."""
    names = ranks.gather(own and own.name)
    return [own] * ranks.size if len(set(names)) == 1 else ranks.gather(own)
