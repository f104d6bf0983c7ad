"""Collectives of small host objects over torch.distributed. An error on one rank reaches all."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        'all_reduce needs the "torch" extra: run pip install ".[torch]" in a clone.', name="torch"
    ) from None

T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    """An error that is sent in place of a value, since raising would leave other ranks waiting."""

    message: str


@dataclass(frozen=True)
class Ranks:
    group: Any
    rank: int
    size: int
    device: str  # This rank computes on this device.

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
        """Make this rank's card the current one, since NCCL sends objects from that card."""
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
        """Combine the ranks' `own()` in a fixed tree, and give all ranks `finish` of the result."""
        value, step = self._attempt(own), 1
        while step < self.size and self.rank % (2 * step) == 0:
            if self.rank + step < self.size:
                received = [None]
                dist.recv_object_list(received, group=self.group, group_src=self.rank + step)
                value = self._attempt(combine, value, received[0])
            step *= 2
        if self.rank > 0:
            dist.send_object_list([value], group=self.group, group_dst=self.rank - step)
        result = [None if self.rank > 0 else self._attempt(finish, value)]
        dist.broadcast_object_list(result, group=self.group, group_src=0)
        if isinstance(result[0], _Failure):
            raise ValueError(result[0].message)
        return result[0]

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, _Failure):
                return argument
        try:
            return function(*arguments)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            return _Failure(f"all_reduce changed no model, as rank {self.rank} failed. {cause}")
