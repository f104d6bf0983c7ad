"""Eager JAX arrays, whose dtypes and precision follow settings that can change between calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpupca.backends.base import Array, Backend, HostArray
from gpupca.backends.host import HOST


class Jax(Backend):
    is_mutable = False

    def __init__(self, device: Any) -> None:
        super().__init__(jnp, device)
        self.is_host = device.platform == "cpu"

    @property
    def has_float64(self) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)

    @property
    def f64(self) -> Backend:
        return self if self.has_float64 and not self.is_host else HOST

    @contextmanager
    def scope(self) -> Iterator[None]:
        # By default, a GPU multiplies float32 in TF32 and a TPU in bfloat16.
        with (
            super().scope(),
            jax.default_matmul_precision("highest"),
            jax.ensure_compile_time_eval(),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    def view(self, array: Array, differentiable: bool) -> tuple[Backend, Array]:
        # On the CPU a NumPy view is free. JAX cannot use a 64-bit array once x64 is off.
        if self.is_host or (array.itemsize == 8 and not self.has_float64):
            return HOST, self.to_host(array)
        return self, array

    def is_contiguous(self, array: Array) -> bool:
        return True

    def absmax(self, block: Array) -> Array:
        return super().absmax(block) + jnp.sum(0 * block)  # XLA's largest entry can pass over NaN.

    def holds(self, array: Array) -> bool:
        return isinstance(array, jax.Array) and of_array(array) is self

    def from_host(self, array: HostArray) -> Array:
        return jax.device_put(array, self.device, may_alias=False)


def of_array(array: Array) -> Backend:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            "gpupca reads values as it goes, so it cannot run under jax.jit, grad or vmap. Fit "
            "outside them, take A, b = gpupca.export.to_affine(model), and compute x @ A.T + b."
        )
    return on_device(min(array.devices(), key=lambda device: device.id))


on_device = cache(Jax)
