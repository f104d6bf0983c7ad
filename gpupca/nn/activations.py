"""Fitting the activations of many layers in one pass over the data."""

import copy
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

if TYPE_CHECKING:
    from gpupca.estimators.incremental import IncrementalPCA

Mask = Callable[[Any], Tensor | None] | str | Literal[False] | None


def collect(
    model: Module,
    layers: str | Iterable[str],
    batches: Iterable[Any],
    *,
    mask: Mask = None,
    **pca_options: Any,
) -> dict[str, "IncrementalPCA"]:
    """Fit a PCA to the output of each layer, on its device, running the model once a batch.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        layers: Names as in `model.named_modules()`. The last axis of an output holds its features.
            Of a tuple or dict output, the first item is taken.
        batches: Tensors, dicts of keyword arguments, or tuples, of which the model gets as many
            items as it requires, so that labels are left out. They move to the model's device.
        mask: The weight of each row, 0 to leave it out. By default, a dict batch's
            `attention_mask`. Otherwise another key, a function of the batch, or `False` for none.
        pca_options: Those of `IncrementalPCA`, such as `n_components`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh())
    >>> collect(model, ["0", "1"], [torch.randn(20, 3)], n_components=2)["1"].components_.shape
    torch.Size([2, 8])
    """
    # Imported here so that a model with a layer of this package loads no scikit-learn.
    from gpupca.estimators.incremental import IncrementalPCA

    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches: pass a single one as [batch].")
    if not (mask is None or mask is False or isinstance(mask, str) or callable(mask)):
        raise TypeError("mask must be a function of the batch, one of its keys, False or None.")
    modules = _find(model, layers)
    fits = {name: IncrementalPCA(**pca_options) for name in modules}
    index, weights = 0, None

    def fit_output(name: str, output: Any) -> None:
        try:
            rows = _first_tensor(output)
            fits[name].partial_fit(rows, sample_weight=_weights_for(rows, weights))
        except ValueError as error:
            raise ValueError(f"Layer {name!r}, batch {index}: {error}") from error

    with _hooked(modules, fit_output), _evaluating(model), torch.no_grad():
        for batch in batches:
            batch = _on_device_of(model, batch)
            weights = _mask_of(batch, mask)
            _run(model, batch, mask)
            index += 1
    if idle := [name for name, fit in fits.items() if not fit.__sklearn_is_fitted__()]:
        raise ValueError(
            f"Layers {idle} gave no rows in {index} batches. Check that the model calls them (it "
            "never calls a ModuleList), and that the batches and the mask are not empty."
        )
    return fits


def _find(model: Module, layers: str | Iterable[str]) -> dict[str, Module]:
    known = dict(model.named_modules(remove_duplicate=False))
    names = [layers] if isinstance(layers, str) else list(layers)
    if not names:
        raise ValueError("layers is empty: pass names from model.named_modules().")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"layers must be names from named_modules(), not {type(name).__name__}."
            )
        if name not in known:
            nearest = difflib.get_close_matches(name, known, cutoff=0)
            raise ValueError(f"The model has no layer {name!r}. The nearest names are {nearest}.")
    return {name: known[name] for name in names}


@contextmanager
def _hooked(modules: dict[str, Module], receive: Callable[[str, Any], None]) -> Iterator[None]:
    def hook(name: str) -> Callable[[Module, Any, Any], None]:
        return lambda module, inputs, output: receive(name, output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(hook(name)))
        yield


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # On that path, the layers of a TransformerEncoder give nested tensors.
        torch.backends.mha.set_fastpath_enabled(False)
        model.eval()
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, mode in modes.items():  # Parents come first, so each child has the last word.
            module.train(mode)


def _on_device_of(model: Module, batch: Any) -> Any:
    parameter = next(model.parameters(), None)
    return batch if parameter is None else _moved(batch, parameter.device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: _moved(item, device) for key, item in value.items()})
        return moved
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def _run(model: Module, batch: Any, mask: Mask) -> None:
    parameters = inspect.signature(model.forward).parameters
    required = [
        name for name, p in parameters.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    if isinstance(batch, Mapping):
        keywords = batch
    else:
        items = batch[: max(len(required), 1)] if isinstance(batch, tuple | list) else [batch]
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


def _mask_of(batch: Any, mask: Mask) -> Tensor | None:
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    keyed = inputs if isinstance(inputs, Mapping) else {}
    if callable(mask):
        found = mask(batch)
    elif isinstance(mask, str):
        if mask not in keyed:
            raise ValueError(f"mask={mask!r} is not a key of the batch: pass a key or a function.")
        found = keyed[mask]
    else:
        found = keyed.get("attention_mask") if mask is None else None
    return None if found is None else torch.as_tensor(found)


def _first_tensor(output: Any) -> Tensor:
    while isinstance(output, tuple | list | Mapping) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, Tensor):
        raise ValueError(
            f"its output is {type(output).__name__}. Name a layer that gives a tensor."
        )
    return output


def _weights_for(output: Tensor, mask: Tensor | None) -> Tensor | None:
    """`mask`, with one entry for each row of `output`."""
    if mask is None:
        return None
    mask, shape = mask.to(output.device), output.shape[:-1]
    if shape in (mask.shape, (mask.numel(),)):  # Some layers see the tokens flattened.
        return mask.reshape(shape)
    if shape == mask.shape[:1]:  # A pooled output has one row for each sequence.
        return mask.flatten(1).any(1)
    raise ValueError(
        f"the mask has shape {tuple(mask.shape)}, but the output has rows of shape {tuple(shape)}. "
        "Pass as mask a function of the batch that gives that shape, or False to use every row."
    )
