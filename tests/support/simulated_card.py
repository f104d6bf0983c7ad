"""A CUDA card's code path on CPU tensors: Triton's interpreter, and tensor cores that truncate."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from gpupca.backends import pytorch
from tests.support import tensor_cores
from tests.support.libraries import ignore_launches

H100, A100, GEFORCE = (9, 0), (8, 0), (8, 9)


class Card(pytorch.TorchCuda):
    processors = 4
    core = tensor_cores.ONLY_THE_SUM_CUT

    def __init__(self, capability, has_triton=False, device="cpu"):
        super().__init__(torch.device(device))
        self.capability, self.is_host = capability, False
        self.has_triton = has_triton

    def free_memory(self):
        return 80 * 10**9

    def upload(self, tensor):
        return tensor.to(self.device, copy=True)

    def launching(self):
        return nullcontext()

    def int8_product(self, left, right):
        """torch's own is very slow on most CPUs, and lacks CUDA's limits."""
        assert len(left) > 16
        assert left.shape[1] % 16 == len(right) % 16 == 0
        assert left.stride(1) == right.stride(1) == 1
        assert left.stride(0) % 16 == right.stride(0) % 16 == 0
        if left.is_meta:
            return torch._int_mm(left, right.T)
        exact = left.numpy().astype(np.float64) @ right.numpy().astype(np.float64).T
        return torch.from_numpy(exact.astype(np.int64).astype(np.int32))


@cache
def _register_bmm():
    """torch has `bmm(..., out_dtype=)` only for CUDA."""

    def bmm(left, right, _):
        pairs = zip(left.double().numpy(), right.double().numpy(), strict=True)
        return torch.from_numpy(np.stack([Card.core.multiply(a, b) for a, b in pairs]))

    library = torch.library.Library("aten", "IMPL")
    library.impl("bmm.dtype", bmm, "CPU")
    return library


def interpret_kernels(monkeypatch, core, real_shapes=False):
    """Unless `real_shapes`, tiles are longer, which takes fewer steps and sums much the same."""
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("Triton compiles for a real GPU here")
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps

    from gpupca.passes.kernels import operand, passes

    def long_shapes(capability):
        return replace(operand.shapes_for(capability), read_rows=512, product_rows=1024)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", tensor_cores.interpreted_dot(core))
    monkeypatch.setattr(ReduceOps, "sum", tensor_cores.sum_in_pairs)
    monkeypatch.setattr(passes, "shapes_for", operand.shapes_for if real_shapes else long_shapes)


@cache
def _shared_card(capability, has_triton, *_):
    return Card(capability, has_triton)


def install(
    capability, monkeypatch, has_triton=False, core=Card.core, real_shapes=False, fresh=False
):
    """Send CPU tensors down that card's path. Unless `fresh`, it remembers its checks."""
    _register_bmm()
    ignore_launches(monkeypatch)
    monkeypatch.setattr(Card, "core", core)
    monkeypatch.setenv("GPUPCA_KERNELS", "always" if has_triton else "never")
    if has_triton:
        interpret_kernels(monkeypatch, core, real_shapes)
    make = _shared_card.__wrapped__ if fresh else _shared_card
    card = make(capability, has_triton, core, real_shapes)
    monkeypatch.setattr(pytorch, "on_device", lambda device: card)
    return card
