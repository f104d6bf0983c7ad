"""The runs and hooks of `collect`, which stream each layer's rows with no wait for a GPU."""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from gpupca.backends import HOST, backend_of
from gpupca.backends.host import single_threaded_blas
from gpupca.data.inputs import as_matrix
from gpupca.estimators.incremental import IncrementalPCA, add_stream
from gpupca.nn.moments import BAD_MASK, are_valid
from gpupca.nn.tokens import FeatureAxes, Tokens, first_item
from gpupca.passes.async_stream import AsyncStream, worth_joining
from gpupca.passes.stream import Stream

_NEVER = torch.iinfo(torch.int64).max


@dataclass(frozen=True)
class _State:
    """A layer's rows so far. It is immutable, so layers that get the same tensors can share it."""

    empty: Tensor  # no rows of one head
    heads: int
    joined: int  # Each stream has this many columns, of whole heads.
    streams: list[Stream]
    source: Any = None  # a weak reference to the tensor that was added last
    version: object = field(default_factory=object)


class Recorder:
    """Runs over the batches, each of which fits the layers that there is memory for."""

    def __init__(
        self,
        axes: FeatureAxes,
        tokens: Tokens,
        heads: Mapping[str, int],
        every_call: bool,
        max_bytes: float | None,
        options: dict[str, Any],
    ) -> None:
        self._axes, self._tokens, self._heads, self._every_call = axes, tokens, heads, every_call
        self._max_bytes, self._options, self.batch = max_bytes, options, 0

    def fit(
        self, modules: Mapping[str, Module], batches: Iterable[Any], inputs: bool, progress: Any
    ) -> dict[str, list[IncrementalPCA]]:
        """Return the fits of each head of the layers that ran. With no rows they are unfitted."""
        fits: dict[str, list[IncrementalPCA]] = {}
        self._reads_once, count = isinstance(batches, Iterator), None
        hidden = None if progress is None else not progress  # None hides it outside a terminal.
        while modules:
            with tqdm(batches, f"{len(modules)} layers to fit", leave=False, disable=hidden) as bar:
                self._run(modules, bar, inputs)
            if count not in (None, self.batch):
                raise ValueError(
                    f"There were {count} batches when first read, and {self.batch} when read "
                    "again. Pass batches that stay the same, such as a list, or raise max_bytes."
                )
            modules = {name: modules[name] for name in modules if name in self._left_over}
            count, fits = self.batch, fits | self._finish(to_host=bool(modules or fits))
        return fits

    def _run(self, modules: Mapping[str, Module], batches: Iterable[Any], inputs: bool) -> None:
        self._states: dict[str, _State] = {}
        self._by_origin = weakref.WeakValueDictionary[Any, _State]()
        self._last_batch: dict[str, int] = {}
        self._deferred: dict[tuple[str | None, str], Tensor] = {}  # each error's first batch
        self._left_over: set[str] = set()
        self._budget, self._held, self._workspace, self.batch = self._max_bytes, 0, 0, 0
        with ExitStack() as hooks:
            for name, layer in modules.items():
                # An input is taken before the layer runs, which may overwrite it.
                add = layer.register_forward_pre_hook if inputs else layer.register_forward_hook
                hooks.enter_context(add(partial(self._hook, name), with_kwargs=True))
            for batch in batches:
                with self._naming(None):
                    call, mask = self._tokens.start(batch), self._tokens.mask
                    if mask is not None and mask.dtype != torch.bool:
                        self._refuse_if(~are_valid(mask), None, f"the {BAD_MASK}")
                call()
                self.batch += 1

    @contextmanager
    def _naming(self, layer: str | None) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(_located(layer, self.batch, error)) from error

    def _refuse_if(self, is_faulty: Tensor, layer: str | None, message: str) -> None:
        """Raise at once if that needs no wait, and otherwise after the last batch."""
        if backend_of(is_faulty).is_gpu:
            batch = torch.where(is_faulty, self.batch, _NEVER)
            self._deferred[layer, message] = self._deferred.get((layer, message), batch).minimum(
                batch
            )
        elif is_faulty:
            raise ValueError(message)

    def _hook(self, name: str, module: Module, args: Any, keywords: Any, *output: Any) -> None:
        if name in self._left_over:
            return
        # Keywords are put in the order of the parameters, whichever way they were passed.
        values = first_item(
            output or args or inspect.signature(module.forward).bind(**keywords).arguments
        )
        with self._naming(name):
            if not (isinstance(values, Tensor) and (output or values.is_floating_point())):
                side, kind = "output" if output else "input", getattr(values, "dtype", type(values))
                raise ValueError(f"its {side} is {kind}. Name a layer that has tensors of floats.")
            if values.is_nested:
                raise ValueError("it has a nested tensor. Pad the batches, and give them a mask.")
            self._take(name, module, values)

    def _take(self, name: str, module: Module, values: Tensor) -> None:
        is_repeat, self._last_batch[name] = self._last_batch.get(name) == self.batch, self.batch
        if is_repeat and not self._every_call:
            raise ValueError(
                "the model calls it more than once, so its fit would mix the calls. Name a "
                "layer that runs once, or pass every_call=True to fit the calls together."
            )
        axis, heads = self._axes.axis(name, module, tuple(values.shape)), self._heads.get(name)
        if axis == values.ndim - 1 > 2 and heads in values.shape[1:-1]:
            raise ValueError(
                f"its values have shape {tuple(values.shape)}, so its heads may have an axis of "
                "their own. Name a layer that has them side by side, such as the projection after "
                "attention, with inputs=True."
            )
        state = self._states.get(name)
        # The same tensor, not written since, gives the same state. Inference mode counts no writes.
        writes = object() if values.is_inference() else values._version
        settings = axis, heads, self._tokens.batch_first.get(name), is_repeat, self.batch
        key = id(values), writes, state and state.version, settings
        if (shared := self._by_origin.get(key)) and shared.source() is values:
            self._states[name] = shared
            return
        rows, weights = self._tokens.weighted(name, values.to_dense().movedim(axis, -1), is_repeat)
        if state := state or self._start(rows, heads or 1):
            streams = self._extended(name, state, rows, weights)
            state = _State(state.empty, state.heads, state.joined, streams, weakref.ref(values))
            self._states[name] = self._by_origin[key] = state
        else:
            self._left_over.add(name)

    def _start(self, rows: Tensor, heads: int) -> _State | None:
        """Return the state of a new layer, or None if it must wait for a later run."""
        width, remainder = divmod(features := rows.shape[-1], heads)
        if remainder:
            raise ValueError(
                f"its {features} features cannot be split into {heads} equal heads. Pass heads as "
                "a dict, with a count for each layer that has heads."
            )
        empty = rows.new_empty((0, width) if rows.ndim > 1 else (width,))
        fit = IncrementalPCA(**self._options).partial_fit(empty)  # Bad options are refused here.
        matrix, kind, joined = as_matrix(empty, device=fit.device), Stream, width
        backend = matrix.backend.f64
        if matrix.storage.is_gpu and not matrix.is_sent:
            kind, joined = AsyncStream, width * min(worth_joining(backend) // width or 1, heads)
        if self._budget is None:
            self._budget = backend.free_memory() / 3 if backend.is_gpu else inf
        # A stream holds a float64 square and gathered rows. Adding rows copies both a few times.
        gathered = kind()._limit(replace(matrix, shape=(0, joined)))
        size = features * (8 * joined + max(rows.itemsize, 4) * gathered)
        workspace = size + 24 * joined * (joined + gathered + rows.shape[:-1].numel())
        if not self._reserve(size, workspace, self._budget):
            return None
        return _State(empty, heads, joined, [kind() for _ in range(0, features, joined)])

    def _reserve(self, size: int, workspace: int, budget: float) -> bool:
        """Reserve `size` more bytes, if they fit beside the largest layer's `workspace`."""
        needed = self._held + size + max(workspace, self._workspace)
        if needed <= budget or not (self._held or self._max_bytes):
            self._held, self._workspace = self._held + size, max(workspace, self._workspace)
            return True
        if not self._held:
            raise ValueError(f"it alone takes {needed:,} bytes. Raise max_bytes to at least that.")
        if self._reads_once:
            raise ValueError(
                f"the layers up to it take more than max_bytes={budget:.3g}, so the batches must "
                "be read again. Pass them as a list or a DataLoader, or raise max_bytes."
            )
        return False

    def _extended(self, name: str, state: _State, rows: Tensor, weights: Tensor | None) -> Any:
        if rows.shape[-1] != (expected := state.empty.shape[-1] * state.heads):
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
        device, parts = self._options.get("device"), torch.split(rows, state.joined, -1)
        matrices = (as_matrix(part, weights, device=device) for part in parts)
        # Once woken, the BLAS's threads spin for 0.1 s on the model's cores. Less work spares them.
        is_small = rows.is_cpu and max(rows.numel(), state.joined**2) * state.joined < 2**32
        with single_threaded_blas() if is_small else nullcontext():
            return [s.with_batch(m) for s, m in zip(state.streams, matrices, strict=True)]

    def _finish(self, to_host: bool) -> dict[str, list[IncrementalPCA]]:
        """Raise the first deferred error, or else give the streams to estimators."""
        errors = [(int(batch), *key) for key, batch in self._deferred.items()]
        batch, layer, message = min(errors, key=lambda error: error[0], default=(_NEVER, None, ""))
        if batch < _NEVER:
            raise ValueError(_located(layer, batch, message))
        fits, done = {}, dict[object, list[Stream]]()
        for name in list(self._states):
            state = self._states.pop(name)
            if state.version not in done:
                try:
                    done[state.version] = list(_of_each_head(state, to_host))
                except ValueError as error:
                    raise ValueError(f"Layer {name!r}: {error}") from error
            empty = state.empty.cpu() if to_host else state.empty
            fits[name] = [IncrementalPCA(**self._options) for _ in range(state.heads)]
            for fit, stream in zip(fits[name], done[state.version], strict=False):
                add_stream(fit.partial_fit(empty), stream, as_matrix(empty, device=fit.device))
        return fits


def _of_each_head(state: _State, to_host: bool) -> Iterator[Stream]:
    for joint in state.streams:
        for stream in (
            joint.read(state.empty.shape[-1]) if isinstance(joint, AsyncStream) else [joint]
        ):
            summary = stream.summary() if to_host else None
            yield stream if summary is None else Stream.of(summary.to(HOST))


def _located(layer: str | None, batch: int, message: object) -> str:
    return f"{'Batch' if layer is None else f'Layer {layer!r}, batch'} {batch}: {message}"
