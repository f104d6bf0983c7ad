"""Buffers that keep their float64 values through a cast of the model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from gpupca.nn.operators import float64_device, uses_int8

_CASTS = (torch.bfloat16, torch.float16, torch.float32)  # the dtypes that FSDP may cast to


class Float64Buffers(torch.nn.Module):
    """A module whose floating-point buffers stay float64, whatever dtype the model is given.

    FSDP casts buffers by assigning to their `.data`, which no hook sees. So the module holds a
    second view of each buffer's float64 memory, and returns to it before the buffer is next used.
    """

    _was_meta = False  # If so, a model loader may have left the buffers uninitialised.

    def __init__(self, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._like = torch.empty(0, device=device, dtype=dtype)  # the module's dtype and device
        if not self._like.is_floating_point():
            raise TypeError(f"dtype must be a floating-point dtype or None, not {dtype}.")
        self._views: dict[str, Tensor] = {}

    def _add_buffer(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float64, persistent: bool = True
    ) -> None:
        device = float64_device(self._like.device)
        self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device), persistent)
        if dtype == torch.float64:
            self._keep_view(name)

    def _keep_view(self, name: str) -> None:
        self._views[name] = view = self.get_buffer(name).detach()
        self._was_meta |= view.is_meta
        # Run the int8 self-test now: it waits for the GPU, which a training step must not.
        uses_int8(view, 4096, 4096, 4096)

    def __setattr__(self, name: str, value: Any) -> None:
        former = self._buffers.get(name) if isinstance(value, Tensor) else None
        if former is not None and not former.is_floating_point():
            value = value.to(former.dtype)  # A checkpoint may hold a count as a float.
        super().__setattr__(name, value)
        if former is not None and name in self._views:
            self._undo_cast(name, accept_rounded=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_views" not in state:  # Release 18a8819 had neither of these.
            self._views = {name: b for name, b in self.named_buffers() if b.dtype == torch.float64}
            self._like = next(self.buffers()).new_empty(0, dtype=torch.get_default_dtype())
        self._undo_casts()  # After unpickling, a view no longer shares its buffer's memory.
        for name in self._views:
            self._keep_view(name)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._undo_casts()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._undo_casts(accept_rounded=True)
        super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(buffer: Tensor) -> Tensor:
            if not any(buffer is each for each in self.buffers()):
                return fn(buffer)  # a parameter, or its gradient
            target = fn(buffer.new_empty(0, dtype=torch.float32)).device
            if float64_device(target) != target:
                return buffer.to(float64_device(target))
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(target)

        self._undo_casts()
        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        for name in self._views:
            self._keep_view(name)
        self._like = fn(self._current_like())
        return self

    def _current_like(self) -> Tensor:
        """Return an empty tensor of the module's dtype, on its device.

        FSDP, and loading with `assign=True`, move the buffers without calling `_apply`.
        """
        device = next(self.buffers()).device
        if float64_device(self._like.device) == device:
            return self._like
        return torch.empty(0, dtype=self._like.dtype, device=device)

    def _undo_casts(self, *, accept_rounded: bool = False) -> None:
        """Restore float64 in each buffer whose memory was replaced since `_keep_view`."""
        if torch.compiler.is_compiling():
            if any(getattr(self, name).dtype != torch.float64 for name in self._views):
                torch.compiler.disable(self._undo_casts)()  # type: ignore[no-untyped-call]
            return
        pairs = {name: (getattr(self, name), view) for name, view in self._views.items()}
        moved = [name for name, pair in pairs.items() if not _is_same_memory(*pair)]
        # For an eval in full precision, FSDP casts every buffer down and then back to float64.
        was_cast_back = len(moved) == len(pairs) and any(
            all(_is_rounding(*pair, dtype) for pair in pairs.values()) for dtype in _CASTS
        )
        for name in moved:
            self._undo_cast(name, accept_rounded=accept_rounded, was_cast=was_cast_back)

    def _undo_cast(self, name: str, *, accept_rounded: bool, was_cast: bool = False) -> None:
        """Make a buffer float64, with its former values if it holds only their rounding."""
        buffer, view = getattr(self, name), self._views[name]
        with torch.inference_mode(False):
            if was_cast or (buffer.dtype in _CASTS and _is_rounding(buffer, view, buffer.dtype)):
                buffer = view.to(buffer.device)
            elif buffer.itemsize == 2 and not (accept_rounded or buffer.is_meta):
                raise ValueError(
                    f"{name} was given new values and was then left in {buffer.dtype}, which is "
                    "too coarse for the statistics of a gpupca.nn layer. Give them to the layer "
                    "with load_state_dict, after any wrapping in FSDP."
                )
            self._buffers[name] = buffer.double()
            self._keep_view(name)


def _is_same_memory(buffer: Tensor, view: Tensor) -> bool:
    return buffer.dtype == view.dtype and buffer.data_ptr() == view.data_ptr()


def _is_rounding(buffer: Tensor, exact: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether `buffer` holds the values of `exact`, rounded to `dtype`."""
    if buffer.is_meta or exact.is_meta:
        return False
    return torch.equal(buffer.double(), exact.to(buffer.device, dtype).double())


def _before_saving(*_: Any) -> None:
    """Do nothing. Layers that release 8121698 pickled name this hook, and the next."""


_before_loading = _before_saving
