"""Turning a batch into a model's arguments, and finding its mask."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from gpupca.nn.faults import Faults

Mask = Callable[[Any], Tensor | None] | str | Literal[False] | None
# Additive attention masks hide a row with this value, as BERT's does, or with a lower one.
_ADDITIVE_PADDING = -1e4


def with_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a batch, or an item of one, with `change` applied to each of its tensors."""
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        result.update({key: with_tensors(change, item) for key, item in value.items()})
        return result
    if type(value) in (tuple, list):
        return type(value)(with_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def first_item(value: Any) -> Any:
    """Return the first item of nested tuples, lists and dicts, passing over any None."""
    while isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        value = next((item for item in items if item is not None), None)
    return value


def _required(model: Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def run(model: Module, batch: Any, mask: Mask) -> None:
    """Call the model on those items of `batch` that it takes."""
    parameters, required = inspect.signature(model.forward).parameters, _required(model)
    if isinstance(batch, Mapping):
        keywords = batch
    else:
        items = batch[: max(len(required), 1)] if isinstance(batch, tuple | list) else [batch]
        if isinstance(batch, list) and len(batch) > len(items) + 1:
            _refuse_columns(batch)
        if len(items) != 1 or not isinstance(items[0], Mapping):
            model(*items)
            return
        keywords = items[0]
    if len(required) == 1 and required[0] not in keywords:
        model(keywords)
        return
    # Any other key that the model does not take is more likely a mistake, and raises.
    spare = {"label", "labels", mask if isinstance(mask, str) else "attention_mask"}
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        spare = set()
    model(**{key: item for key, item in keywords.items() if key in parameters or key not in spare})


def _refuse_columns(batch: list[Any]) -> None:
    """Refuse what a DataLoader makes of rows that are lists: a list with one tensor per column."""
    if all(isinstance(x, Tensor) and x.ndim == 1 and x.dtype == batch[0].dtype for x in batch):
        raise ValueError(
            f"A batch is a list of {len(batch)} vectors, which a DataLoader makes of rows that are "
            "lists, and the model would get only the first columns. Give the DataLoader "
            "collate_fn=torch.tensor. If the later vectors are labels, pass each batch as a tuple."
        )


def mask_of(model: Module, batch: Any, mask: Mask, faults: Faults) -> Tensor | None:
    """Return the weights that the `mask` argument of `collect` finds in `batch`."""
    if mask is False:
        return None
    keyed = _named_items(model, batch)
    if callable(mask):
        found = mask(batch)
    elif mask is None:
        found = keyed.get("attention_mask")
        _refuse_other_masks(batch, keyed, faults)
    elif mask in keyed:
        found = keyed[mask]
    else:
        raise ValueError(f"mask={mask!r} is not a key of the batch: pass a key or a function.")
    return found if found is None or isinstance(found, Tensor) else torch.as_tensor(found)


def _named_items(model: Module, batch: Any) -> Mapping[Any, Any]:
    """Return the items of a dict, or those of a tuple under the names of the model's arguments."""
    if not isinstance(batch, tuple | list):
        return batch if isinstance(batch, Mapping) else {}
    named = dict(zip(_required(model), batch, strict=False))
    for item in reversed(batch):
        if isinstance(item, Mapping):
            named.update(item)
    return named


def _refuse_other_masks(batch: Any, keyed: Mapping[Any, Any], faults: Faults) -> None:
    """Refuse a batch that seems to mark its padding by anything but `attention_mask`."""
    if keyed.get("attention_mask") is not None:
        suspects = {repr(key): keyed[key] for key in keyed if key == "decoder_attention_mask"}
    else:
        suspects = {repr(key): keyed[key] for key in keyed if "mask" in str(key).lower()}
        if isinstance(batch, tuple | list) and batch and isinstance(first := batch[0], Tensor):
            # The rows are the vectors of the first item, or its entries if those are token ids.
            rows = first.shape[:-1] if first.is_floating_point() else first.shape
            for index, item in enumerate(batch[1:], 1):
                if len(rows) > 1 and isinstance(item, Tensor) and item.shape == rows:
                    suspects[str(index)] = item
    for place, item in suspects.items():
        if isinstance(item, Tensor):
            zero = item == 0
            has_mask_values = (zero | (item == 1) | (item <= _ADDITIVE_PADDING)).all()
            faults.refuse_if(
                has_mask_values & zero.any() & ~zero.all(),
                f"batch[{place}] may be a mask of padding. Pass as mask its key, or a function of "
                "the batch that gives 0 for the rows to leave out, or False to use every row.",
            )
