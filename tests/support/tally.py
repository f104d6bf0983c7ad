"""Counting what a call asks of a simulated card: launches, transfers and memory."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpupca.backends import base, host

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._linalg_check_errors}
ALLOCATING = {aten.empty, aten.new_empty, aten.empty_like, aten.scalar_tensor, aten.lift_fresh}


def watch_reads(monkeypatch, read):
    """Call `read` in place of every copy of a tensor to the host."""
    plain = base.to_numpy

    def to_numpy(array):
        return read(array) if torch.is_tensor(array) else plain(array)

    for module in (base, host):
        monkeypatch.setattr(module, "to_numpy", to_numpy)


class Tally(TorchDispatchMode):
    """Use it as a context. `kernels` names the Triton launches, which `launches` includes."""

    def __init__(self, card, monkeypatch, runs_kernels=True):
        super().__init__()
        self.launches = self.reads = self.uploads = self.flops = self.live = self.peak = 0
        self.kernels, self.is_counting = [], False
        watch_reads(monkeypatch, self._counted(base.to_numpy, "reads"))
        monkeypatch.setattr(card, "number", self._counted(card.number, "reads"))
        monkeypatch.setattr(card, "upload", self._counted(card.upload, "uploads"))
        if card.has_triton:
            self._watch_kernels(monkeypatch, runs_kernels)

    def __enter__(self):
        self.is_counting = True
        return super().__enter__()

    def __exit__(self, *error):
        self.is_counting = False
        return super().__exit__(*error)

    @contextmanager
    def paused(self):
        before, self.is_counting = self.is_counting, False
        try:
            yield
        finally:
            self.is_counting = before

    def _counted(self, function, counter):
        def counted(array):
            setattr(self, counter, getattr(self, counter) + self.is_counting)
            with self.paused():
                return function(array)

        return counted

    def _watch_kernels(self, monkeypatch, runs_kernels):
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def launch(kernel, *arguments, **options):
            if self.is_counting:
                self.launches += 1
                self.kernels.append(kernel.__name__)
            with self.paused():
                return run(kernel, *arguments, **options) if runs_kernels else None

        monkeypatch.setattr(InterpretedFunction, "run", launch)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        operator = function.overloadpacket
        if not self.is_counting:
            return result
        self.reads += operator in WAITING
        tensors = [
            r for r in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(r)
        ]
        if any(torch._C._is_alias_of(t, a) for t in tensors for a in args if torch.is_tensor(a)):
            self.launches += function._schema.is_mutable
            return result
        self.launches += bool(tensors) and operator not in ALLOCATING
        if operator in (aten.mm, aten.bmm):
            self.flops += 2 * result.numel() * args[0].shape[-1]
        if (kwargs or {}).get("dtype") == torch.float64 and operator is aten.sum:
            self.peak = max(self.peak, self.live + 8 * args[0].numel())  # it converts its input
        for tensor in tensors:
            self.live += tensor.nbytes
            self.peak = max(self.peak, self.live)
            weakref.finalize(tensor.untyped_storage(), self._free, tensor.nbytes)
        return result

    def _free(self, size):
        self.live -= size
