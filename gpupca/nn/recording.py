"""The forward hooks of `collect`, which summarise each layer's rows without waiting for a GPU."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from gpupca.backends import HOST, backend_of
from gpupca.backends.host import single_threaded_blas
from gpupca.data.inputs import as_matrix
from gpupca.estimators.incremental import IncrementalPCA, add_stream
from gpupca.nn.moments import BAD_MASK, are_valid_weights
from gpupca.nn.tokens import FeatureAxes, Tokens, first_item
from gpupca.passes.async_stream import AsyncStream, worth_joining
from gpupca.passes.stream import Stream

_NEVER = torch.iinfo(torch.int64).max  # the batch number of an error that has not happened


@dataclass(frozen=True)
class _State:
    """A layer's rows so far. It is immutable, so layers that get the same tensors can share it."""

    no_rows: Tensor  # (0, features of one head), in the layer's dtype and on its device
    heads: int
    stream_width: int  # On a GPU, several small heads share a stream, which saves launches.
    streams: list[Stream]
    source: Any = None  # a weak reference to the tensor that was added last
    identity: object = field(default_factory=object)  # a key that keeps no stream alive


@dataclass
class Recorder:
    """One run over the batches, which fits as many of the layers as `max_bytes` allows."""

    axes: FeatureAxes
    tokens: Tokens
    heads: Mapping[str, int]
    inputs: bool
    every_call: bool
    max_bytes: float | None
    options: dict[str, Any]  # of `IncrementalPCA`

    def __post_init__(self) -> None:
        self._budget, self._reserved, self._workspace = self.max_bytes, 0, 0  # in bytes
        self._states: dict[str, _State] = {}
        self._shareable = weakref.WeakValueDictionary[Any, _State]()
        self._last_batch: dict[str, int] = {}
        self._deferred: dict[tuple[str | None, str], Tensor] = {}  # (layer, error): first batch
        self.postponed: set[str] = set()  # the layers that are left for a later run
        self.batch = 0

    def run(self, modules: Mapping[str, Module], batches: Iterable[Any], is_one_shot: bool) -> None:
        """Call the model on each batch, with a hook on each of `modules`."""
        self._is_one_shot, inputs = is_one_shot, self.inputs
        with ExitStack() as hooks:
            for name, layer in modules.items():
                # An input is taken before the layer runs, which may overwrite it.
                add = layer.register_forward_pre_hook if inputs else layer.register_forward_hook
                hooks.enter_context(add(partial(self._hook, name), with_kwargs=True))
            for batch in batches:
                with self._locating_errors(None):
                    call, mask = self.tokens.prepare_call(batch), self.tokens.mask
                    if mask is not None and mask.dtype != torch.bool:
                        self._refuse_if(~are_valid_weights(mask), None, f"the {BAD_MASK}")
                call()
                self.batch += 1

    @contextmanager
    def _locating_errors(self, layer: str | None) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(_located(layer, self.batch, error)) from error

    def _refuse_if(self, is_bad: Tensor, layer: str | None, message: str) -> None:
        """Raise at once on a CPU. On a GPU, reading `is_bad` would wait, so `finish` raises."""
        if backend_of(is_bad).is_gpu:
            batch, key = torch.where(is_bad, self.batch, _NEVER), (layer, message)
            self._deferred[key] = self._deferred.get(key, batch).minimum(batch)
        elif is_bad:
            raise ValueError(message)

    def _hook(self, name: str, module: Module, args: Any, keywords: Any, *output: Any) -> None:
        if name in self.postponed:
            return
        # Keywords are put in the order of the parameters, whichever way they were passed.
        values = first_item(
            output or args or inspect.signature(module.forward).bind(**keywords).arguments
        )
        with self._locating_errors(name):
            if not (isinstance(values, Tensor) and (output or values.is_floating_point())):
                side, kind = "output" if output else "input", getattr(values, "dtype", type(values))
                raise ValueError(f"its {side} is {kind}. Name a layer that has tensors of floats.")
            if values.is_nested:
                raise ValueError("it has a nested tensor. Pad the batches, and give them a mask.")
            self._record(name, module, values)

    def _record(self, name: str, module: Module, values: Tensor) -> None:
        is_repeat = self._last_batch.get(name) == self.batch
        self._last_batch[name] = self.batch
        if is_repeat and not self.every_call:
            raise ValueError(
                "the model calls it more than once, so its fit would mix the calls. Name a "
                "layer that runs once, or pass every_call=True to fit the calls together."
            )
        axis, heads = self.axes.axis(name, module, tuple(values.shape)), self.heads.get(name)
        if axis == values.ndim - 1 > 2 and heads in values.shape[1:-1]:
            raise ValueError(
                f"its values have shape {tuple(values.shape)}, so its heads may have an axis of "
                "their own. Name a layer that has them side by side, such as the projection after "
                "attention, with inputs=True."
            )
        state = self._states.get(name)
        # Equal states that get the same tensor, unchanged, stay equal. Inference tensors have no
        # version counter to show a change, so they are never shared.
        version = object() if values.is_inference() else values._version
        settings = axis, heads, self.tokens.batch_first.get(name), is_repeat, self.batch
        key = id(values), version, state and state.identity, settings
        if (shared := self._shareable.get(key)) and shared.source() is values:
            self._states[name] = shared
            return
        features_last = values.to_dense().movedim(axis, -1)
        rows, weights = self.tokens.rows_to_fit(name, features_last, is_repeat)
        if state := state or self._new_state(rows, heads or 1):
            streams = self._add(name, state, rows, weights)
            state = replace(state, streams=streams, source=weakref.ref(values), identity=object())
            self._states[name] = self._shareable[key] = state
        else:
            self.postponed.add(name)

    def _new_state(self, rows: Tensor, heads: int) -> _State | None:
        """Return the state of a new layer, or None if it must wait for a later run."""
        width, remainder = divmod(features := rows.shape[-1], heads)
        if remainder:
            raise ValueError(
                f"its {features} features cannot be split into {heads} equal heads. Pass heads as "
                "a dict, with a count for each layer that has heads."
            )
        no_rows = rows.new_empty((0, width) if rows.ndim > 1 else (width,))
        fit = IncrementalPCA(**self.options).partial_fit(no_rows)  # Bad options are refused here.
        matrix, stream, stream_width = as_matrix(no_rows, device=fit.device), Stream(), width
        backend = matrix.backend.f64
        if matrix.storage.is_gpu and not matrix.is_sent:
            stream = AsyncStream()
            stream_width *= min(worth_joining(backend) // width or 1, heads)
        if self._budget is None:
            self._budget = backend.free_memory() / 3 if backend.is_gpu else inf
        # A stream holds a float64 scatter matrix and buffered rows. A batch needs a copy of that
        # state, and up to three float64 copies of one stream's matrix and rows.
        buffered = stream._limit(replace(matrix, shape=(0, stream_width)))
        size = features * (8 * stream_width + max(rows.itemsize, 4) * buffered)
        workspace = size + 24 * stream_width * (stream_width + buffered + rows.shape[:-1].numel())
        if not self._reserve(size, workspace, self._budget):
            return None
        return _State(no_rows, heads, stream_width, [stream] * ceil(features / stream_width))

    def _reserve(self, size: int, workspace: int, budget: float) -> bool:
        """Reserve `size` more bytes, if they fit beside the largest layer's `workspace`."""
        workspace, is_first = max(workspace, self._workspace), not self._reserved
        needed = self._reserved + size + workspace
        if needed <= budget or (is_first and self.max_bytes is None):
            self._reserved, self._workspace = self._reserved + size, workspace
            return True
        if is_first:
            raise ValueError(f"it alone takes {needed:,} bytes. Raise max_bytes to at least that.")
        if self._is_one_shot:
            raise ValueError(
                f"the layers up to it take more than max_bytes={budget:.3g}, so the batches must "
                "be read again. Pass them as a list or a DataLoader, or raise max_bytes."
            )
        return False

    def _add(self, name: str, state: _State, rows: Tensor, weights: Tensor | None) -> list[Stream]:
        if rows.shape[-1] != (expected := state.no_rows.shape[-1] * state.heads):
            raise ValueError(
                f"it has {rows.shape[-1]} features, where it had {expected} before. Pass as axis "
                "the axis that holds its features."
            )
        if isinstance(state.streams[0], AsyncStream) and rows.is_floating_point():
            is_bad = ~(torch.linalg.vector_norm(rows, torch.inf, dim=-1) < torch.inf)
            self._refuse_if(
                (is_bad if weights is None else is_bad & (weights != 0)).any(),
                name,
                "its values contain NaN or infinity. Leave those rows out with mask, or run the "
                "model in a wider dtype if it overflows.",
            )
        device, width = self.options.get("device"), state.stream_width
        matrices = (as_matrix(x, weights, device=device) for x in torch.split(rows, width, -1))
        # NumPy's BLAS threads spin for 0.1 s after a product, which slows the model's next layer.
        is_small = rows.is_cpu and max(rows.numel(), width**2) * width < 2**32
        with single_threaded_blas() if is_small else nullcontext():
            return [s.with_batch(m) for s, m in zip(state.streams, matrices, strict=True)]

    def finish(self, to_host: bool) -> dict[str, list[IncrementalPCA]]:
        """Raise the first deferred error, or else return the fit of each head of each layer."""
        errors = [(int(batch), *key) for key, batch in self._deferred.items()]
        batch, layer, message = min(errors, key=lambda error: error[0], default=(_NEVER, None, ""))
        if batch < _NEVER:
            raise ValueError(_located(layer, batch, message))
        fits, finished = {}, dict[object, list[Stream]]()
        for name in list(self._states):
            state = self._states.pop(name)  # This frees its GPU memory before the next is read.
            if state.identity not in finished:
                try:
                    finished[state.identity] = list(_head_streams(state, to_host))
                except ValueError as error:
                    raise ValueError(f"Layer {name!r}: {error}") from error
            no_rows = state.no_rows.cpu() if to_host else state.no_rows
            fits[name] = [IncrementalPCA(**self.options) for _ in range(state.heads)]
            for fit, stream in zip(fits[name], finished[state.identity], strict=False):
                add_stream(fit.partial_fit(no_rows), stream, as_matrix(no_rows, device=fit.device))
        return fits


def fit_layers(
    new_recorder: Callable[[], Recorder],
    modules: Mapping[str, Module],
    batches: Iterable[Any],
    progress: bool | None,
) -> tuple[dict[str, list[IncrementalPCA]], int]:
    """Return the fits of the layers that ran, unfitted without rows, and the number of batches."""
    fits: dict[str, list[IncrementalPCA]] = {}
    count, hide = 0, None if progress is None else not progress  # None: hide outside a terminal
    # A progress bar is iterable again only if what it wraps is.
    is_one_shot = isinstance(batches.iterable if isinstance(batches, tqdm) else batches, Iterator)
    while modules:
        recorder = new_recorder()
        with tqdm(batches, f"Layers to fit: {len(modules)}", leave=False, disable=hide) as bar:
            recorder.run(modules, bar, is_one_shot)
        if fits and count != recorder.batch:
            raise ValueError(
                f"There were {count} batches when first read, and {recorder.batch} when read "
                "again. Pass batches that stay the same, such as a list, or raise max_bytes."
            )
        modules = {name: modules[name] for name in modules if name in recorder.postponed}
        fits |= recorder.finish(to_host=bool(modules or fits))
        count = recorder.batch
    return fits, count


def _head_streams(state: _State, to_host: bool) -> Iterator[Stream]:
    """Yield a checked stream for each head."""
    for joint in state.streams:
        parts = joint.read(state.no_rows.shape[-1]) if isinstance(joint, AsyncStream) else [joint]
        for stream in parts:
            summary = stream.summary() if to_host else None
            yield stream if summary is None else Stream.of(summary.to(HOST))


def _located(layer: str | None, batch: int, message: object) -> str:
    return f"{'Batch' if layer is None else f'Layer {layer!r}, batch'} {batch}: {message}"
