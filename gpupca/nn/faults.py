"""Refusals that depend on values, without a wait for the card that holds those values."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gpupca.backends import backend_of

_NEVER = torch.iinfo(torch.int64).max


class Faults:
    """The place that a run of batches has reached, and the first batch that had each fault."""

    def __init__(self) -> None:
        self.batch = 0
        self._layer: str | None = None
        self._first: dict[tuple[str | None, str], Tensor] = {}

    @contextmanager
    def in_layer(self, name: str) -> Iterator[None]:
        """Return a context whose errors name this layer and the batch."""
        self._layer = name
        try:
            yield
        except ValueError as error:
            raise ValueError(_placed(name, self.batch, error)) from error
        finally:
            self._layer = None

    def refuse_if(self, is_faulty: Tensor, message: str) -> None:
        """Raise at once if that needs no wait, and otherwise leave it to `raise_first`."""
        if backend_of(is_faulty).is_card:
            key, batch = (self._layer, message), torch.where(is_faulty, self.batch, _NEVER)
            self._first[key] = self._first[key].minimum(batch) if key in self._first else batch
        elif is_faulty:
            raise ValueError(message)

    def raise_first(self) -> None:
        """Wait for the card, and raise the fault that came first, if there was one."""
        found = {key: batch for key, first in self._first.items() if (batch := int(first)) < _NEVER}
        if found:
            layer, message = first = min(found, key=found.__getitem__)
            raise ValueError(_placed(layer, found[first], message))


def _placed(layer: str | None, batch: int, message: object) -> str:
    where = "Batch" if layer is None else f"Layer {layer!r}, batch"
    return f"{where} {batch}: {message}"
