"""Fitting the activations of many layers: `collect`, and the choice of layers."""

import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from gpupca.nn.tokens import FeatureAxes, Tokens

Layer = str | type[Module]


def collect(
    model: Module,
    layers: Layer | Iterable[Layer],
    batches: Iterable[Any],
    *,
    mask: Callable[[Any], Tensor | None] | str | Literal[False] | None = None,
    axis: int | Mapping[Layer, int] | None = None,
    inputs: bool = False,
    skip: int = 0,
    pool: Literal["last", "mean"] | None = None,
    heads: int | Mapping[Layer, int] | None = None,
    batch_first: bool | Mapping[Layer, bool] | None = None,
    every_call: bool = False,
    max_bytes: float | None = None,
    progress: bool | None = None,
    **pca_options: Any,
) -> dict[str, Any]:
    """Return an `IncrementalPCA` of each layer's output, by the layer's name.

    The model runs in eval mode without gradients, and is left as it was found. On a GPU nothing is
    read back before the last batch, so a NaN is reported then, with its layer and batch.

    Parameters
    ----------
    model : Module
    layers : str, type, or iterable of those
        Names as in `model.named_modules()`, module types, or patterns: "h.*" is the children of
        `h`, and "**.mlp" is every `mlp`. A tuple or dict output gives its first item. `axis`,
        `heads` and `batch_first` may be dicts with such keys.
    batches : iterable
        Tensors, dicts of keyword arguments, or tuples whose first items are the model's required
        arguments. They move to the model's device.
    mask : callable, str or False, optional
        A function of the batch, or a key, that gives each row's weight, where 0 leaves it out. The
        default is the batch's `attention_mask`, and `False` uses every row.
    axis : int, optional
        The axis of the features. The default is the channels of a convolution, norm or pooling,
        and otherwise the last axis. An output that could be either is refused.
    inputs : bool
        Fit each layer's first argument instead of its output.
    skip : int
        Leave out this many first tokens of each sequence, not counting its padding. Use it
        for analysis only: a fit that compresses a layer must include those tokens.
    pool : {"last", "mean"}, optional
        Fit one row for each sequence: the last, or the weighted mean, of its kept tokens.
    heads : int, optional
        Split the features into this many equal parts, and give the layer a list of fits.
    batch_first : bool, optional
        Whether a layer's rows are (batch, length) or (length, batch), where shapes do not tell.
    every_call : bool
        Allow a layer that runs more than once in a batch, and fit all its outputs.
    max_bytes : int, optional
        The memory for the layers that are being fitted. The default is a third of a GPU's free
        memory, and no limit on a CPU. Past it, the batches are run once for each group of layers,
        so a generator is refused, and the fits are returned on the CPU.
    progress : bool, optional
        Show a progress bar. The default is to do so in a terminal.
    **pca_options
        The options of `IncrementalPCA`, such as `n_components`.

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh())
    >>> collect(model, "*", [torch.randn(20, 3)], n_components=2)["1"].components_.shape
    torch.Size([2, 8])
    """
    # A late import, so that a model with a layer of this package loads no scikit-learn.
    from gpupca.nn.recording import Recorder, fit_layers

    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches: pass a single one as [batch].")
    if not (mask is None or mask is False or isinstance(mask, str) or callable(mask)):
        raise TypeError("mask must be a function of the batch, one of its keys, False or None.")
    if not isinstance(inputs, bool):
        raise TypeError(f"inputs must be True or False, not {inputs!r}. It holds for all layers.")
    if not isinstance(skip, Integral) or int(skip) < 0:
        raise ValueError(f"skip={skip!r} is not a number of tokens. Pass an integer, such as 1.")
    if pool not in (None, "last", "mean"):
        raise ValueError(f"pool={pool!r} is not known. Use 'last', 'mean' or None.")
    if not (max_bytes is None or (isinstance(max_bytes, Real) and max_bytes > 0)):
        raise ValueError(f"max_bytes={max_bytes!r} is not a number of bytes, such as 8e9.")
    if pca_options.get("half_life") is not None:
        raise TypeError("collect weighs all batches alike. For half_life, call partial_fit.")
    modules = dict(model.named_modules(remove_duplicate=False))
    matches = _select_layers(layers, modules)
    modules = {name: modules[name] for names in matches.values() for name in names}
    split = _by_layer("heads", heads, modules)
    if min(split.values(), default=1) < 1:
        raise ValueError(f"heads={heads!r} is not a number of heads. Pass 1 or more.")
    axes = FeatureAxes(_by_layer("axis", axis, modules), inputs)
    orders = _by_layer("batch_first", batch_first, modules, bool)
    tokens = Tokens(model, mask, orders, int(skip), pool)
    recorder = partial(Recorder, axes, tokens, split, inputs, every_call, max_bytes, pca_options)
    with _evaluating(model), torch.no_grad(), axes.observing(model):
        fits, count = fit_layers(recorder, modules, batches, progress)
    idle: list[Layer] = [layer for layer, names in matches.items() if fits.keys().isdisjoint(names)]
    idle += [name for name, each in fits.items() if not each[0].__sklearn_is_fitted__()]
    if idle:
        raise ValueError(
            f"Layers {idle} gave no rows in {count} batches. Check that the model calls "
            "them (it never calls a ModuleList), and that mask and skip leave some rows."
        )
    return {
        name: fits[name] if name in split else fits[name][0] for name in modules if name in fits
    }


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards restore each module's own mode."""
    # `train` also sets children, so a module that several parents share comes after each of them.
    modes = [(each, each.training) for _, each in model.named_modules(remove_duplicate=False)]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    # A graph that was compiled earlier would pass over the hooks. Loading the compiler is slow.
    may_be_compiled = "torch._dynamo" in sys.modules
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # The fast path gives nested tensors.
        model.eval()
        with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, mode in modes:
            module.train(mode)


def _matching_names(layer: Layer, modules: Mapping[str, Module]) -> list[str]:
    """Return the names that match a type, a name, or a glob with `.` as its separator."""
    if isinstance(layer, type):
        return [name for name, module in modules.items() if isinstance(module, layer)]
    if layer in modules:
        return [layer]
    return [name for name in modules if name and _glob(layer.split("."), name.split("."))]


def _glob(pattern: list[str], name: list[str]) -> bool:
    if not pattern or not name:
        return pattern == name
    if pattern[0] == "**":
        return any(_glob(pattern[1:], name[start:]) for start in range(len(name) + 1))
    return fnmatchcase(name[0], pattern[0]) and _glob(pattern[1:], name[1:])


def _select_layers(layers: Any, modules: Mapping[str, Module]) -> dict[Layer, list[str]]:
    """Return the names for each item of `layers`, and refuse an item that has none."""
    found = {}
    for layer in [layers] if isinstance(layers, str | type) else layers:
        if not isinstance(layer, str | type):
            kind = type(layer).__name__
            raise TypeError(f"layers must be types, or names of named_modules(), not {kind}.")
        found[layer] = _matching_names(layer, modules)
        if not found[layer]:
            nearest = _suggestion(layer, modules)
            raise ValueError(f"No layer of the model matches {layer!r}. {nearest}")
    if not found:
        raise ValueError("layers is empty: pass names from model.named_modules().")
    return found


def _suggestion(layer: Layer, modules: Mapping[str, Module]) -> str:
    if isinstance(layer, type):
        return f"Its types are {sorted({type(each).__name__ for each in modules.values()})}."
    # A model with a task's head holds the same layers under a prefix, such as "transformer".
    names = _matching_names(f"**.{layer}", modules) or list(modules)
    names = [re.sub(r"\b\d+\b", "*", name) if "*" in layer else name for name in names]
    return f"The nearest names are {difflib.get_close_matches(layer, set(names), cutoff=0)}."


def _by_layer(
    option: str, value: Any, modules: Mapping[str, Module], kind: type = int
) -> dict[str, Any]:
    """Return an option's value for each layer that has one. A name overrules a pattern or type."""
    if not isinstance(value, Mapping):
        value = {} if value is None else dict.fromkeys(modules, value)
    found: dict[str, Any] = {}
    for key, each in sorted(value.items(), key=lambda item: item[0] in modules):
        if not (names := _matching_names(key if isinstance(key, type) else str(key), modules)):
            raise ValueError(
                f"{option} has the key {key!r}, which is not among layers: {[*modules]}."
            )
        if not isinstance(each, Integral) or isinstance(each, bool) != (kind is bool):
            wanted = "True or False" if kind is bool else "an integer"
            raise TypeError(f"{option} must be {wanted}, or a dict of such by layer, not {each!r}.")
        found |= dict.fromkeys(names, kind(each))
    return found
