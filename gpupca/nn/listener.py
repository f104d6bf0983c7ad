"""The hooks of `collect`, which turn what the layers take or give into weighted rows."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.nn import Module

from gpupca.nn.batches import Mask, first_item, mask_of, run, with_tensors
from gpupca.nn.faults import Faults
from gpupca.nn.features import FeatureAxes
from gpupca.nn.recording import Recording
from gpupca.nn.tokens import Tokens


class Listener:
    """It runs each batch, and records the rows that its hooks are given meanwhile."""

    def __init__(
        self,
        names: Iterable[str],
        heads: Mapping[str, int],
        axes: FeatureAxes,
        tokens: Tokens,
        every_call: bool,
        options: dict[str, Any],
    ) -> None:
        self._heads, self._axes, self._tokens, self._every_call = heads, axes, tokens, every_call
        self._faults = faults = Faults()
        self._recordings = {name: Recording(heads.get(name, 1), faults, options) for name in names}
        self._last_batch: dict[str, int] = {}  # Each layer that has run did so last in this batch.
        self._in_doubt: list[tuple[str, Tensor]] = []  # These rows wait for a trial.
        self._trial_size = 0  # During a trial, the batch has this many sequences.

    def run(self, model: Module, batch: Any, mask: Mask) -> None:
        if (parameter := next(model.parameters(), None)) is not None:
            batch = with_tensors(lambda tensor: tensor.to(parameter.device), batch)
        first = first_item(batch)
        shape = () if getattr(first, "is_nested", False) else getattr(first, "shape", ())
        self._tokens.start(mask_of(model, batch, mask, self._faults), shape)
        run(model, batch, mask)
        if self._in_doubt and self._tokens.trusts_batches:
            self._try_fewer_sequences(model, batch, mask)
        while self._in_doubt:
            name, rows = self._in_doubt.pop(0)
            with self._faults.in_layer(name):
                self._record(name, rows, may_be_pooled=False)
        self._faults.batch += 1

    def _try_fewer_sequences(self, model: Module, batch: Any, mask: Mask) -> None:
        """Run a part of a batch with as many sequences as tokens, to see which axis shrinks."""
        whole = self._tokens.sequences
        self._trial_size = size = 1 if whole == 2 else 2  # Some models squeeze a single one away.
        with suppress(Exception):  # If the model cannot take it, the caller is asked for the order.
            part = with_tensors(lambda x: x[:size] if x.shape[:1] == (whole,) else x, batch)
            run(model, part, mask)
        self._trial_size = 0

    def on_input(self, name: str, module: Module, args: Any, keywords: Any) -> None:
        # Keywords are put in the order of the parameters, whichever way they were passed.
        value = first_item(args or inspect.signature(module.forward).bind(**keywords).arguments)
        with self._faults.in_layer(name):
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                kind = getattr(value, "dtype", type(value).__name__)
                raise ValueError(f"its input is {kind}. Name a layer that takes tensors of floats.")
            self._take(name, module, value)

    def on_output(self, name: str, module: Module, args: Any, output: Any) -> None:
        with self._faults.in_layer(name):
            if not isinstance(value := first_item(output), Tensor):
                kind = type(value).__name__
                raise ValueError(f"its output is {kind}. Name a layer that gives tensors.")
            self._take(name, module, value)

    def _take(self, name: str, module: Module, values: Tensor) -> None:
        if values.is_nested:
            raise ValueError(
                "its values are a nested tensor. Pad the batches, and give them an attention_mask."
            )
        rows = self._axes.features_last(name, module, values.to_dense())
        self._tokens.observe(name, rows.shape[:-1], self._trial_size or self._tokens.sequences)
        if self._trial_size:
            return
        is_repeat = self._last_batch.get(name) == self._faults.batch
        self._last_batch[name] = self._faults.batch
        if is_repeat and not self._every_call:
            raise ValueError(
                "the model calls it more than once, so its fit would mix the calls. Name a "
                "layer that runs once, or pass every_call=True to fit the calls together."
            )
        has_more_axes = rows.ndim > 3 and rows.shape == values.shape
        if has_more_axes and self._heads.get(name) in rows.shape[1:-1]:
            raise ValueError(
                f"its values have shape {tuple(values.shape)}, so its heads may have an axis of "
                "their own. Name a layer that has them side by side, such as the projection after "
                "attention, with inputs=True."
            )
        if self._tokens.is_in_doubt(name, rows.shape[:-1]):
            self._in_doubt.append((name, rows.clone()))
        else:
            self._record(name, rows, may_be_pooled=not is_repeat)

    def _record(self, name: str, rows: Tensor, may_be_pooled: bool) -> None:
        self._recordings[name].add(rows, self._tokens.weights(name, rows, may_be_pooled))

    def fits(self, matches: Mapping[str, list[str]]) -> dict[str, Any]:
        """Return the fits of the layers that ran. Each name or pattern must have one."""
        self._faults.raise_first()
        fits = {}
        for name in filter(self._last_batch.__contains__, self._recordings):
            try:
                fits[name] = self._recordings[name].finish()
            except ValueError as error:
                raise ValueError(f"Layer {name!r}: {error}") from error
        idle = [pattern for pattern, names in matches.items() if fits.keys().isdisjoint(names)]
        idle += [name for name, each in fits.items() if not each[0].__sklearn_is_fitted__()]
        if idle:
            raise ValueError(
                f"Layers {idle} gave no rows in {self._faults.batch} batches. Check that the model "
                "calls them (it never calls a ModuleList), and that mask and skip leave some rows."
            )
        return {name: each if name in self._heads else each[0] for name, each in fits.items()}
