"""Fitting the activations of many layers in one pass over the data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch.nn import Module

from gpupca.nn.batches import Mask
from gpupca.nn.features import FeatureAxes, channel_axis
from gpupca.nn.patterns import by_layer, chosen
from gpupca.nn.tokens import Tokens


def collect(
    model: Module,
    layers: str | Iterable[str],
    batches: Iterable[Any],
    *,
    mask: Mask = None,
    axis: int | Mapping[str, int] | None = None,
    inputs: bool = False,
    skip: int = 0,
    heads: int | Mapping[str, int] | None = None,
    batch_first: bool | Mapping[str, bool] | None = None,
    every_call: bool = False,
    **pca_options: Any,
) -> dict[str, Any]:
    """Return an `IncrementalPCA` of each layer's output, from one pass over the batches.

    The model runs in eval mode without gradients, and is left as it was found. On a GPU nothing is
    read back before the last batch, so a NaN is reported then, with its layer and batch.

    Args:
        layers: Names as in `model.named_modules()`, or patterns: "h.*" is the children of `h`, and
            "**.mlp" is every `mlp` at any depth. A tuple or dict output gives its first item.
        batches: Tensors, dicts of keyword arguments, or tuples. They move to the model's device.
            The model gets as many items of a tuple as it requires, so labels are left out.
        mask: The weight of each row, where 0 leaves it out. The default is the batch's
            `attention_mask`. Pass another key, a function of the batch, or `False` for no mask.
        axis: The axis of an output that holds its features. The default is the channels of a
            convolution, norm or pooling, and otherwise the last axis. Any other output needs it
            if it has four or more axes, or such a layer's length or channels.
        inputs: Fit each layer's first argument instead of its output.
        skip: Leave out this many first tokens of each sequence, not counting its padding.
        heads: Split the features into this many equal parts, and give the layer a list of fits.
        batch_first: Whether a layer's rows are (batch, length) or (length, batch). It is asked for
            where that matters and their shapes do not tell.
        every_call: Allow a layer that runs more than once in a batch, and fit all its outputs.
        pca_options: The options of `IncrementalPCA`, such as `n_components`.

    `axis`, `heads` and `batch_first` may be dicts, whose keys are names or patterns.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh())
    >>> collect(model, "*", [torch.randn(20, 3)], n_components=2)["1"].components_.shape
    torch.Size([2, 8])
    """
    # This import is late so that a model with a layer of this package loads no scikit-learn.
    from gpupca.nn.listener import Listener

    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches: pass a single one as [batch].")
    if not (mask is None or mask is False or isinstance(mask, str) or callable(mask)):
        raise TypeError("mask must be a function of the batch, one of its keys, False or None.")
    if not isinstance(inputs, bool):
        raise TypeError(f"inputs must be True or False, not {inputs!r}. It holds for all layers.")
    if not isinstance(skip, Integral) or int(skip) < 0:
        raise ValueError(f"skip={skip!r} is not a number of tokens. Pass an integer, such as 1.")
    modules = dict(model.named_modules(remove_duplicate=False))
    matches = chosen(layers, modules)
    modules = {name: modules[name] for names in matches.values() for name in names}
    split = by_layer("heads", heads, modules)
    if min(split.values(), default=1) < 1:
        raise ValueError(f"heads={heads!r} is not a number of heads. Pass 1 or more.")
    axes = FeatureAxes(by_layer("axis", axis, modules), inputs)
    orders = by_layer("batch_first", batch_first, modules, bool)
    tokens = Tokens(model, orders, int(skip), is_mask_computed=callable(mask))
    listener = Listener(modules, split, axes, tokens, every_call, pca_options)

    with ExitStack() as hooks, _evaluating(model), torch.no_grad():
        for module in model.modules():
            if channel_axis(module, ndim=3) is not None:
                hooks.enter_context(module.register_forward_hook(axes.observe))
        for name, module in modules.items():
            if inputs:  # This runs before the layer, which may overwrite its input.
                hook = partial(listener.on_input, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(partial(listener.on_output, name)))
        for batch in batches:
            listener.run(model, batch, mask)
    return listener.fits(matches)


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
