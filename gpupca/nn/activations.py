"""Fitting the activations of many layers in one pass over the data."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from gpupca.nn.batches import Mask, mask_of, moved, run, weights_for
from gpupca.nn.features import Axis, FeatureAxes, channel_axis

if TYPE_CHECKING:
    from gpupca.estimators.incremental import IncrementalPCA


def collect(
    model: Module,
    layers: str | Iterable[str],
    batches: Iterable[Any],
    *,
    mask: Mask = None,
    axis: Axis = None,
    every_call: bool = False,
    **pca_options: Any,
) -> dict[str, "IncrementalPCA"]:
    """Fit a PCA to the output of each layer, on its device, running the model once per batch.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        layers: Names as in `model.named_modules()`. A tuple or dict output gives its first item.
        batches: Tensors, dicts of keyword arguments, or tuples. They move to the model's device.
            The model gets as many items of a tuple as it requires, so labels are left out.
        mask: The weight of each row, where 0 leaves it out. The default is the batch's
            `attention_mask`. Pass another key, a function of the batch, or `False` for no mask.
        axis: The axis of an output that holds its features, or a dict of them by layer. The default
            is the channels of a convolution, norm or pooling, and otherwise the last axis. Any
            other output needs it if it has four or more axes, or such a layer's length or channels.
        every_call: Allow a layer that runs more than once in a batch, and fit all its outputs.
        pca_options: The options of `IncrementalPCA`, such as `n_components`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh())
    >>> collect(model, ["0", "1"], [torch.randn(20, 3)], n_components=2)["1"].components_.shape
    torch.Size([2, 8])
    """
    # This import is late so that a model with a layer of this package loads no scikit-learn.
    from gpupca.estimators.incremental import IncrementalPCA

    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches: pass a single one as [batch].")
    if not (mask is None or mask is False or isinstance(mask, str) or callable(mask)):
        raise TypeError("mask must be a function of the batch, one of its keys, False or None.")
    modules = _find(model, layers)
    fits = {name: IncrementalPCA(**pca_options) for name in modules}
    axes = FeatureAxes(axis, list(modules))
    index, weights, called = 0, None, set[str]()

    def fit_output(name: str, module: Module, inputs: Any, output: Any) -> None:
        try:
            is_repeat = name in called
            if is_repeat and not every_call:
                raise ValueError(
                    "the model calls it more than once, so its fit would mix the calls. Name a "
                    "layer that runs once, or pass every_call=True to fit the calls together."
                )
            called.add(name)
            rows = axes.features_last(name, module, _first_tensor(output))
            row_weights = weights_for(rows, weights, may_be_pooled=not is_repeat)
            fits[name].partial_fit(rows, sample_weight=row_weights)
        except ValueError as error:
            raise ValueError(f"Layer {name!r}, batch {index}: {error}") from error

    with ExitStack() as hooks, _evaluating(model), torch.no_grad():
        for module in model.modules():
            if channel_axis(module, ndim=3) is not None:
                hooks.enter_context(module.register_forward_hook(axes.observe))
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(fit_output, name)))
        for batch in batches:
            if (parameter := next(model.parameters(), None)) is not None:
                batch = moved(batch, parameter.device)
            weights = mask_of(model, batch, mask)
            called.clear()
            run(model, batch, mask)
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
            raise TypeError(f"layers must be names of named_modules(), not {type(name).__name__}.")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, cutoff=0)
            raise ValueError(f"The model has no layer {name!r}. The nearest names are {nearest}.")
    return {name: known[name] for name in names}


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


def _first_tensor(output: Any) -> Tensor:
    while isinstance(output, tuple | list | Mapping) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, Tensor):
        raise ValueError(f"its output is {type(output).__name__}. Name a layer that gives tensors.")
    return output
