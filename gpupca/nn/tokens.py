"""The weight of each row that a layer gives, from a batch's mask and the tokens to skip."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module


class Tokens:
    """Whether each layer has its sequences or their tokens first, and the weights that follow."""

    def __init__(
        self, model: Module, batch_first: Mapping[str, bool], skip: int, is_mask_computed: bool
    ) -> None:
        self._given, self._seen, self._skip = batch_first, dict[str, bool](), skip
        # A model with one of torch's length-first layers may take batches that have the length
        # first, beside masks that do not.
        self.trusts_batches = all(getattr(m, "batch_first", True) for m in model.modules())
        self._mask: Tensor | None = None
        # A function may give the mask transposed, which only one that is not square can show.
        self._is_transposed = None if is_mask_computed else False
        self.sequences: int | None = None

    def start(self, mask: Tensor | None, shape: tuple[int, ...]) -> None:
        """Take the next batch's mask, and the shape of its first item."""
        self._mask = mask
        if mask is not None and mask.ndim == 2 and mask.shape[0] != mask.shape[1]:
            self._is_transposed = self.trusts_batches and mask.shape[::-1] == shape[:2]
        if mask is not None and mask.ndim and not self._is_transposed:
            shape = mask.shape
        self.sequences = shape[0] if shape else None

    def observe(self, name: str, rows: torch.Size, sequences: int | None) -> None:
        """Note the order of a layer's rows, if just one of their two axes has that length."""
        if len(rows) == 2 and rows.count(sequences) == 1:
            self._seen[name] = rows[0] == sequences

    def is_in_doubt(self, name: str, rows: torch.Size) -> bool:
        """Tell whether the weights of these rows depend on an order that is not yet known."""
        is_weighted = self._skip > 0 or self._mask is not None
        is_square = len(rows) == 2 and 1 < rows[0] == rows[1] == self.sequences
        return is_weighted and is_square and name not in self._given and name not in self._seen

    def weights(self, name: str, values: Tensor, may_be_pooled: bool) -> Tensor | None:
        """Return one weight for each row of `values`, whose features are last."""
        rows, mask = values.shape[:-1], self._mask
        if mask is None and not self._skip:
            return None
        batch_first = self._given.get(name, self._seen.get(name, True))
        if mask is None and len(rows) == 2:
            shape = rows if batch_first else rows[::-1]
            if name in self._given or shape[0] == self.sequences:
                mask = values.new_ones(shape)
        if mask is None or (self._skip and mask.ndim != 2):
            raise ValueError(
                f"skip needs sequences of tokens, but its rows have shape {tuple(rows)}. Pass a "
                "mask of shape (batch, length), or collect this layer without skip."
            )
        mask = mask.to(values.device)
        if self._is_transposed and mask.ndim == 2 and name not in self._given:
            if batch_first:  # Only a layer that has the length first explains such a mask.
                raise ValueError(
                    f"the mask has shape {tuple(mask.shape)}, which is the batch's transposed. "
                    "Pass it as (batch, length). If it is that already, and the batch has the "
                    "length first, pass batch_first for the order of this layer's rows."
                )
            mask = mask.T
        if may_be_pooled and mask.ndim > 1 and rows == mask.shape[:1] and rows[0] < mask.numel():
            return mask.flatten(1).any(1)  # There is one row for each sequence.
        if mask.ndim == 2:
            self._refuse_unknown_order(name, rows)
            if self._skip:  # Counting what the mask keeps passes over any padding on the left.
                mask = mask * ((mask != 0).cumsum(1) > self._skip)
        ordered = mask if batch_first or mask.ndim != 2 else mask.T
        if rows in (ordered.shape, (mask.numel(),)):  # Some layers see the tokens flattened.
            return ordered.reshape(rows)
        raise ValueError(
            f"the mask has shape {tuple(mask.shape)}, but its rows have shape {tuple(rows)}. Pass "
            "as mask a function of the batch that fits them, or False to use every row."
        )

    def _refuse_unknown_order(self, name: str, rows: torch.Size) -> None:
        if name in self._given:
            return
        is_flat = len(rows) == 1
        if (
            self.is_in_doubt(name, rows)
            or ((is_flat or self._skip) and not self.trusts_batches)
            or (is_flat and not all(self._seen.values()))
            or (self._is_transposed is None and not self._seen.get(name, True))
        ):
            raise ValueError(
                f"its rows have shape {tuple(rows)}, which does not tell the order of their "
                "tokens. Pass batch_first=True for (batch, length), False for (length, batch), or "
                "a dict of those by layer. A mask must then be (batch, length)."
            )
