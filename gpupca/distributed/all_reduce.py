"""Merge the streams of all torch.distributed ranks, and solve once. An error reaches every rank."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from gpupca.backends import HOST, Backend
from gpupca.data.inputs import Schema
from gpupca.data.options import Options
from gpupca.distributed.copies import TrackedStream, parts_to_add
from gpupca.model.fitted import Model
from gpupca.passes.stream import Stream, Summary, merge
from gpupca.solvers.fit import solve_stream

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        'all_reduce needs the "torch" extra: run pip install ".[torch]" in a clone.', name="torch"
    ) from None

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Collectives of small host objects."""

    group: Any
    rank: int
    size: int
    device: str  # of this rank's rows

    @classmethod
    def of(cls, group: Any, device: str) -> "Ranks | None":
        """Return this process's place in the group, or None if it is alone or not a member."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise ValueError(
                    "WORLD_SIZE says that there are other ranks, but there is no process group. "
                    "Call torch.distributed.init_process_group before all_reduce."
                )
            return None
        rank = dist.get_rank(group)
        return None if rank < 0 else cls(group, rank, dist.get_world_size(group), device)

    def scope(self) -> AbstractContextManager[Any]:
        """Make this rank's GPU the current device, from which NCCL sends objects."""
        if "cpu:" in dist.get_backend_config(self.group):
            return nullcontext()
        group: Any = self.group or dist.group.WORLD
        device = torch.device(group.bound_device_id or self.device)
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def reduce(
        self, own: Callable[[], T], combine: Callable[[T, T], T], finish: Callable[[T], Any]
    ) -> Any:
        """Combine each rank's `own()` in a binary tree. All ranks get `finish` of the result."""
        value, step = self._try(own), 1
        while step < self.size and self.rank % (2 * step) == 0:
            if self.rank + step < self.size:
                received = [None]
                dist.recv_object_list(received, group=self.group, group_src=self.rank + step)
                value = self._try(combine, value, received[0])
            step *= 2
        if self.rank > 0:
            dist.send_object_list([value], group=self.group, group_dst=self.rank - step)
        result = [None if self.rank > 0 else self._try(finish, value)]
        dist.broadcast_object_list(result, group=self.group, group_src=0)
        if isinstance(result[0], ValueError):
            raise result[0]
        return result[0]

    def _try(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return an error in place of a value, since raising would leave other ranks waiting."""
        for argument in arguments:
            if isinstance(argument, ValueError):
                return argument
        try:
            return function(*arguments)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            return ValueError(f"all_reduce changed no model, as rank {self.rank} failed. {cause}")


def common_schema(schemas: Sequence[Schema | None]) -> Schema | None:
    """Return the ranks' shared columns. Every rank checks the same list, so all raise or none."""
    known = {rank: schema for rank, schema in enumerate(schemas) if schema is not None}
    if not known:
        return None
    first = max(known, key=lambda rank: (bool(known[rank].names), bool(known[rank].labels)))
    for rank, schema in known.items():
        known[first].check(schema, f"rank {first}", f"Rank {rank}")
    return known[first]


def all_reduce(
    ranks: Ranks, stream: TrackedStream, options: Callable[[], Options]
) -> tuple[TrackedStream, dict[Options, Model]]:
    """Return the stream of all ranks' rows, and its model if it has enough rows for one.

    Only the first rank solves, since other thread counts or devices would round differently.
    """
    # The base's ids grow with the number of ranks, so they are sent only if they differ.
    digest = hashlib.sha256(repr(stream.base_ids).encode()).digest()
    digests, own_ids = zip(*ranks.gather((digest, stream.own_ids)), strict=True)
    is_common = len(set(digests)) == 1
    base_ids = [stream.base_ids] * ranks.size if is_common else ranks.gather(stream.base_ids)
    chosen = parts_to_add(list(zip(base_ids, own_ids, strict=True)))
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

    def finish(summary: Summary | None) -> tuple[Summary | None, dict[Options, Model]]:
        solved, wanted = {}, options()
        with suppress(ValueError):  # If there are too few rows, reading a result will say so.
            solved[wanted] = solve_stream(Stream.of(summary and summary.to(backend)), wanted)
        return summary, solved

    summary, solved = ranks.reduce(own, combine, finish)
    return TrackedStream.of_base(summary, chain(*{*base_ids, *own_ids})), solved
