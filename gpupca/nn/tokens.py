"""How `collect` calls the model on a batch, and finds a layer's feature axis and row weights.

Shapes, names and signatures decide, never values. Input that has two readings is refused.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

# The channel axis of torch's layers. Negative axes also hold for input without a batch axis.
_CHANNEL_AXES: dict[int, tuple[type[nn.Module], ...]] = {
    1: (
        nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm,
        nn.LocalResponseNorm,
    ),
    -2: (nn.Conv1d, nn.ConvTranspose1d, nn.InstanceNorm1d),
    -3: (
        nn.Conv2d, nn.ConvTranspose2d, nn.InstanceNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.LPPool2d,
        nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d, nn.FractionalMaxPool2d, nn.MaxUnpool2d,
    ),
    -4: (
        nn.Conv3d, nn.ConvTranspose3d, nn.InstanceNorm3d, nn.MaxPool3d, nn.AvgPool3d, nn.LPPool3d,
        nn.AdaptiveMaxPool3d, nn.AdaptiveAvgPool3d, nn.FractionalMaxPool3d, nn.MaxUnpool3d,
    ),
}  # fmt: skip
# These have a channel axis only for 3-D input. On 2-D input, they pool each row's features.
_POOLS_1D = (
    nn.MaxPool1d, nn.AvgPool1d, nn.LPPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d,
    nn.MaxUnpool1d,
)  # fmt: skip
_NAME_THE_MASK = (
    "Pass as mask a function of the batch that gives 0 for the rows to leave out, or False to use "
    "every row."
)


def _channel_axis(module: nn.Module, ndim: int) -> int | None:
    """Return the axis of the channels in an output of `ndim` axes, unless it is last or absent."""
    if isinstance(module, _POOLS_1D):
        return 1 if ndim == 3 else None
    axis = next((axis for axis, kinds in _CHANNEL_AXES.items() if isinstance(module, kinds)), None)
    return None if axis == ndim - 1 else axis


class FeatureAxes:
    """The feature axis of each named layer: as given, or inferred from its first batch."""

    def __init__(self, given: Mapping[str, int], of_inputs: bool) -> None:
        self._axes, self._of_inputs = dict(given), of_inputs
        self._channels_first: set[tuple[int, ...]] = set()

    @contextmanager
    def observing(self, model: nn.Module) -> Iterator[None]:
        """Record the output shapes of all layers that have a channel axis, within a context."""

        def observe(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and _channel_axis(module, output.ndim) is not None:
                self._channels_first.add(tuple(output.shape))

        with ExitStack() as hooks:
            for module in model.modules():
                if _channel_axis(module, ndim=3) is not None:
                    hooks.enter_context(module.register_forward_hook(observe))
            yield

    def axis(self, name: str, module: nn.Module, shape: tuple[int, ...]) -> int:
        if name not in self._axes:
            self._axes[name] = self._infer(module, shape)
        if not -len(shape) <= (axis := self._axes[name]) < len(shape):
            raise ValueError(f"its values have shape {shape}, and no axis {axis}.")
        return axis % len(shape)

    def _infer(self, module: nn.Module, shape: tuple[int, ...]) -> int:
        # A subclass with a `forward` of its own may rearrange the axes.
        is_torchs = type(module).forward.__module__.startswith("torch.nn.")
        if is_torchs and (axis := _channel_axis(module, len(shape))) is not None:
            return axis
        # An output with the length or the channels of an earlier layer may have channels first.
        is_ambiguous = any(
            (len(seen) == len(shape) and seen[-1] == shape[-1])
            or (len(shape) == 3 and seen[1] == shape[1])
            for seen in self._channels_first
        )
        if self._of_inputs and len(shape) == 3:  # The layers inside it have not yet been observed.
            is_ambiguous |= any(_channel_axis(inner, 3) is not None for inner in module.modules())
        if len(shape) < 4 and ((is_torchs and isinstance(module, nn.Linear)) or not is_ambiguous):
            return -1
        raise ValueError(
            f"its values have shape {shape}, which does not tell where the features are. Pass "
            "axis=1 for channels first, axis=-1 for features last, or a dict of those by layer."
        )


def first_item(value: Any) -> Any:
    """Return the first item of nested tuples, lists and dicts, passing over any None."""
    while isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        value = next((item for item in items if item is not None), None)
    return value


def _to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | nn.utils.rnn.PackedSequence):
        return value.to(device)  # type: ignore[arg-type]
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        result.update({key: _to_device(item, device) for key, item in value.items()})
        return result
    if type(value) in (tuple, list):
        return type(value)(_to_device(item, device) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(_to_device(item, device) for item in value)
    return value


class Tokens:
    """The model's call for each batch, and the weight of each row that a layer then gives."""

    def __init__(
        self, model: nn.Module, mask: Any, batch_first: Mapping[str, bool], skip: int, pool: Any
    ) -> None:
        self._model, self._mask_option, self._skip, self._pool = model, mask, skip, pool
        self.batch_first = batch_first  # by layer, as the caller gave it
        self._inferred: dict[str, bool] = {}  # the same, as earlier batches' shapes showed it
        self._parameters = signature(model.forward).parameters
        positional = [p for p in self._parameters.values() if p.kind < p.VAR_POSITIONAL]
        self._required = [p.name for p in positional if p.default is p.empty]
        # These keys are dropped if the model does not take them. Any other is likely a mistake.
        droppable = {"label", "labels", mask if isinstance(mask, str) else "attention_mask"}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        self._dropped_keys = set() if takes_any else droppable - self._parameters.keys()
        # If the model has a layer with batch_first=False, its batches may be length-first too.
        self._all_batch_first = all(getattr(m, "batch_first", True) for m in model.modules())
        configs = (getattr(module, "config", None) for module in model.modules())
        self._has_decoder = any(getattr(each, "is_encoder_decoder", False) for each in configs)
        self.mask: Tensor | None = None  # of the current batch
        self._shape: tuple[int, ...] = ()  # of the current batch's first item

    def prepare_call(self, batch: Any) -> Callable[[], Any]:
        """Find the next batch's mask, and return the call of the model on it."""
        if (parameter := next(self._model.parameters(), None)) is not None:
            batch = _to_device(batch, parameter.device)
        args, keywords, rest = self._split(batch)
        given = _by_name([keywords, *args], [None, *self._required])
        left_out = _by_name(rest, range(len(args), len(args) + len(rest)))
        first = first_item(batch)
        self._shape = () if getattr(first, "is_nested", False) else getattr(first, "shape", ())
        suspects = [key for key, item in left_out.items() if self._may_be_mask(key, item, keywords)]
        takes_more = len(self._parameters) > len(args) + len(keywords)
        if suspects and takes_more and self._mask_option is not False:
            raise ValueError(
                f"the model would run without the item {suspects[0]!r}, which may be its mask. "
                "Pass each batch as a dict of the model's arguments, or pass mask=False."
            )
        if self._mask_option is None:
            mask = self._default_mask(left_out | given, first)
        elif isinstance(self._mask_option, str):
            mask = self._mask_at(self._mask_option, given, left_out)
        else:
            mask = None if self._mask_option is False else self._mask_option(batch)
        self.mask = mask if mask is None or isinstance(mask, Tensor) else torch.as_tensor(mask)
        return partial(self._model, *args, **keywords)

    def _split(self, batch: Any) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """Return the model's arguments, its keyword arguments, and the items that are left out."""
        items = list(batch) if isinstance(batch, tuple | list) else [batch]
        required, count = self._required, len(self._required) or 1
        args, rest = items[:count], items[count:]
        columns = (torch.is_tensor(x) and x.ndim == 1 and x.dtype == args[0].dtype for x in items)
        if isinstance(batch, list) and len(rest) > 1 and all(columns):
            raise ValueError(
                f"it is a list of {len(batch)} vectors, which a DataLoader makes of rows that are "
                "lists, and the model would get only the first columns. Give the DataLoader "
                "collate_fn=torch.tensor. If the later vectors are labels, pass a tuple."
            )
        is_dict = len(args) == 1 and isinstance(args[0], Mapping)
        if not is_dict or (len(required) == 1 and required[0] not in args[0]):
            return args, {}, rest
        keywords = dict(args[0])
        dropped = {key: keywords.pop(key) for key in self._dropped_keys & keywords.keys()}
        return [], keywords, [*rest, dropped]

    def _may_be_mask(self, key: Any, item: Any, keywords: dict[str, Any]) -> bool:
        """Tell whether an item that the model does not get could be a mask that it needs."""
        if isinstance(key, int):
            return bool(getattr(item, "ndim", 0) > 1)
        if key == self._mask_option != "attention_mask":  # It may serve only to choose the rows.
            return any("mask" in name.lower() for name in self._parameters.keys() - keywords.keys())
        return "mask" in str(key).lower()

    def _default_mask(self, named: dict[Any, Any], first: Any) -> Any:
        """Return any `attention_mask`, and refuse a batch that may mark its padding otherwise."""
        if "attention_mask" not in named:
            is_float = isinstance(first, Tensor) and first.is_floating_point()
            tokens = self._shape[:-1] if is_float else self._shape  # Integers are token ids.
            for key, item in named.items():
                is_by_token = len(tokens) > 1 and getattr(item, "shape", ()) == tokens
                if is_by_token if isinstance(key, int) else "mask" in str(key).lower():
                    raise ValueError(f"the item {key!r} may be a mask. {_NAME_THE_MASK}")
        elif self._has_decoder or any(str(key).startswith("decoder_") for key in named):
            raise ValueError(
                "its attention_mask is the encoder's, and does not hold for the decoder. Pass "
                "mask='attention_mask' for layers of the encoder, and for the keys and values of "
                "cross-attention. For the decoder's others, pass mask='decoder_attention_mask' or "
                "mask=lambda b: b['labels'] != -100."
            )
        return named.get("attention_mask")

    def _mask_at(self, key: str, given: dict[Any, Any], left_out: dict[Any, Any]) -> Any:
        if key in given and not key.endswith("attention_mask"):
            raise ValueError(
                f"the model takes {key!r}, whose 1s could mean rows to keep or to leave out. Pass "
                f"mask=lambda b: b[{key!r}] for the first, and add == 0 for the second."
            )
        if key not in (named := left_out | given):
            raise ValueError(f"mask={key!r} is not a key of the batch. {_NAME_THE_MASK}")
        return named[key]

    def rows_to_fit(
        self, name: str, values: Tensor, is_repeat: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the rows to fit and their weights, from `values` whose features are last."""
        rows, needs_length = values.shape[:-1], bool(self._skip or self._pool)
        mask = None if self.mask is None else self.mask.to(values.device)
        if mask is None and not needs_length:
            return values, None
        if mask is None and len(rows) == 2:  # Every token counts.
            is_first = self._is_batch_first(name, rows, self._shape[:1], needs_length)
            mask = values.new_ones(rows if is_first else rows[::-1], dtype=torch.bool)
        if mask is None or (needs_length and mask.ndim != 2):
            raise ValueError(
                f"skip and pool need sequences of tokens, but its rows have shape {tuple(rows)}. "
                "Pass a mask of shape (batch, length), or collect this layer without them."
            )
        if not is_repeat and rows == mask.shape[:1] and rows[0] < mask.numel():
            return values, mask.flatten(1).any(1)  # The model has pooled each sequence.
        is_flat, is_first = rows == (mask.numel(),), True
        if mask.ndim == 2 and (is_flat or sorted(rows) == sorted(mask.shape)):
            is_first = self._is_batch_first(name, rows, mask.shape[:1], needs_length or is_flat)
        if rows != (shape := mask.shape if is_first else mask.shape[::-1]) and not is_flat:
            raise ValueError(
                f"the mask has shape {tuple(mask.shape)}, but its rows have shape {tuple(rows)}. "
                + _NAME_THE_MASK
            )
        values = values.reshape(*shape, values.shape[-1])
        if self._skip:  # Only kept tokens are counted, so padding may be on the left.
            mask = mask * ((mask != 0).cumsum(1) > self._skip)
        if self._pool is None:
            return values, mask if is_first else mask.T
        return _pooled(values if is_first else values.transpose(0, 1), mask, self._pool)

    def _is_batch_first(
        self, name: str, rows: tuple[int, ...], sequences: tuple[int, ...], needs_length: bool
    ) -> bool:
        """Tell whether the rows start with the first axis of the mask, or else of the batch.

        With `needs_length`, that axis must also be known to be the sequences, and not the tokens.
        """
        if name in self.batch_first:
            return self.batch_first[name]
        if len(rows) == 2 and sequences and rows.count(sequences[0]) == 1:
            self._inferred[name] = rows[0] == sequences[0]
        # Flattened rows are batch-first unless another layer has shown the opposite.
        is_known = all(self._inferred.values()) if len(rows) == 1 else name in self._inferred
        is_transposed = self._shape[:1] != sequences == self._shape[1:2]
        is_unclear = not is_known or (needs_length and (is_transposed or not self._all_batch_first))
        if is_unclear and max(rows) > 1:
            raise ValueError(
                f"its rows have shape {tuple(rows)}, which does not tell the order of their "
                "tokens. Pass batch_first=True for (batch, length), False for (length, batch), or "
                "a dict of those by layer. A mask must then be (batch, length)."
            )
        return self._inferred.get(name, True)


def _by_name(items: list[Any], names: Iterable[Any]) -> dict[Any, Any]:
    """Return items under these names, and the entries of any dict under their keys."""
    named: dict[Any, Any] = {}
    for name, item in zip(names, items, strict=False):
        named.update(item if isinstance(item, Mapping) else {name: item})
    return {name: item for name, item in named.items() if item is not None}


def _pooled(values: Tensor, mask: Tensor, pool: str) -> tuple[Tensor, Tensor]:
    """Return one row for each sequence of `values` (batch, length, p), and which have a token."""
    is_kept = mask != 0
    if pool == "last":
        last = is_kept.cumsum(1).argmax(1)  # The first maximum is at the last kept token.
        return values.take_along_dim(last[:, None, None], 1)[:, 0], is_kept.any(1)
    weights = mask.to(torch.promote_types(values.dtype, torch.float32))
    weights = (weights / weights.sum(1, keepdim=True)).unsqueeze(-1)
    return torch.where(is_kept.unsqueeze(-1), values * weights, 0).sum(1), is_kept.any(1)
