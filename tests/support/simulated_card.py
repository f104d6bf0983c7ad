"""A CUDA card's code path on CPU tensors, with tensor cores that truncate as real ones do."""

from functools import cache

import numpy as np
import torch

from gpupca.backends import pytorch

STEP = 16  # products that a tensor core adds at once


def _cut(values, like, bits):
    """Round toward zero, to `bits` significant bits of `like`."""
    unit = np.ldexp(1.0, np.frexp(like)[1] - bits)
    return np.trunc(values / unit) * unit


def truncating_bmm(left, right, cut_products=False):
    """Each step's sum is cut to float32. The harsher model first cuts each product to 26 bits."""
    left, right = left.double().numpy(), right.double().numpy()
    total = np.zeros((*left.shape[:2], right.shape[2]))
    for start in range(0, left.shape[2], STEP):
        a, b = left[:, :, start : start + STEP], right[:, start : start + STEP]
        if cut_products:
            terms = a[:, :, :, None] * b[:, None]
            largest = np.maximum(np.abs(total), np.abs(terms).max(axis=2))
            total += _cut(terms, largest[:, :, None], 26).sum(axis=2)
        else:
            total += a @ b
        total.view(np.int64)[...] &= -1 << 29  # float64 has 29 bits more than float32
    return torch.from_numpy(total).float()


class Card(pytorch.TorchCuda):
    cut_products = False

    def __init__(self, capability, device="cpu"):
        super().__init__(torch.device(device))
        self.capability, self.is_host = capability, False

    def free_memory(self):
        return 80 * 10**9

    def upload(self, tensor):
        return tensor.to(self.device, copy=True)


@cache
def _register_kernel():
    """torch has `bmm(..., out_dtype=)` only for CUDA."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("bmm.dtype", lambda a, b, _: truncating_bmm(a, b, Card.cut_products), "CPU")
    return library


_card = cache(Card)


def install(capability, monkeypatch, fresh=False):
    _register_kernel()
    card = Card(capability) if fresh else _card(capability)
    monkeypatch.setattr(pytorch, "on_device", lambda device: card)
    return card
