"""The fits of one layer's heads, which take their rows without waiting for a card."""

from typing import Any

import torch
from torch import Tensor

from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import LARGEST_WEIGHT, Matrix
from gpupca.estimators.incremental import IncrementalPCA, add_stream
from gpupca.nn.faults import Faults
from gpupca.passes.unread import UnreadStream, worth_joining


class Recording:
    """One `IncrementalPCA` for each head. On a card, they get their rows only in `finish`."""

    def __init__(self, heads: int, faults: Faults, options: dict[str, Any]) -> None:
        self._fits, self._faults = [IncrementalPCA(**options) for _ in range(heads)], faults
        self._empty: Matrix | None = None  # This has the columns and the device of one head.
        self._streams: list[UnreadStream] = []  # Each holds `_joined` columns, of whole heads.
        self._joined = 0

    def add(self, rows: Tensor, weights: Tensor | None) -> None:
        """Add rows of shape (..., heads * width)."""
        empty = self._empty = self._empty or self._start(rows)
        if rows.shape[-1] != (expected := empty.width * len(self._fits)):
            raise ValueError(
                f"it has {rows.shape[-1]} features, where it had {expected} before. Pass as axis "
                "the axis that holds its features."
            )
        if not self._streams:
            for fit, head in zip(self._fits, torch.split(rows, empty.width, -1), strict=True):
                fit.partial_fit(head, sample_weight=weights)
            return
        self._watch(rows, weights)
        parts = zip(self._streams, torch.split(rows, self._joined, -1), strict=True)
        self._streams = [stream.with_batch(as_matrix(part, weights)) for stream, part in parts]

    def _start(self, rows: Tensor) -> Matrix:
        width, left_over = divmod(rows.shape[-1], heads := len(self._fits))
        if left_over:
            raise ValueError(
                f"its {rows.shape[-1]} features cannot be split into {heads} equal heads. Pass "
                "heads as a dict, with a count for each layer that has heads."
            )
        none = rows.new_empty((0, width) if rows.ndim > 1 else (width,))
        for fit in self._fits:
            fit.partial_fit(none)  # This refuses bad options before a pass is spent.
        empty = as_matrix(none, device=self._fits[0].device)
        if empty.storage.is_card and not empty.is_sent:
            self._joined = width * max(1, worth_joining(empty.backend) // width)
            self._streams = [UnreadStream() for _ in range(0, rows.shape[-1], self._joined)]
        return empty

    def _watch(self, rows: Tensor, weights: Tensor | None) -> None:
        """Note the batch of any value that spoils the streams, which could not tell it later."""
        if weights is not None and weights.dtype != torch.bool:
            weights = weights.double()
            self._faults.refuse_if(
                ~((weights >= 0) & (weights < LARGEST_WEIGHT)).all(),
                "the mask has a weight that is negative, NaN or too large. Use 1 to keep a row, "
                "and 0 to leave it out.",
            )
        if rows.is_floating_point():
            is_spoilt = ~(torch.linalg.vector_norm(rows, torch.inf, dim=-1) < torch.inf)
            self._faults.refuse_if(
                (is_spoilt if weights is None else is_spoilt & (weights != 0)).any(),
                "its values contain NaN or infinity. Leave those rows out with mask, or run the "
                "model in a wider dtype if it overflows.",
            )

    def finish(self) -> list[IncrementalPCA]:
        """Return the fits, which are unfitted if there were no rows."""
        fits = iter(self._fits)
        while self._streams and (empty := self._empty):
            for stream, fit in zip(self._streams.pop(0).read(empty.width), fits, strict=False):
                add_stream(fit, stream, empty)
        return self._fits
