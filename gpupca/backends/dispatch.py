"""The choice among a GPU's implementations of the passes: cuBLAS, int8 digits and Triton."""

import os
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from typing import Any

from gpupca.backends import digits
from gpupca.backends.arithmetic import Products
from gpupca.backends.checks import CHECKS
from gpupca.backends.cuda import Cuda
from gpupca.backends.passes import Passes
from gpupca.backends.rows import Rows

OLDEST_FOR_TRITON = (8, 0)
# Importing Triton and compiling the kernels of a fit and a transform took 6 s on an empty cache.
STARTUP_SECONDS = 6.0
_forgone: dict[Cuda, float] = defaultdict(float)  # Seconds that the kernels would have saved.


def exact_passes(rows: Rows) -> Passes:
    """Return the fastest passes that have float64's accuracy on float32 and narrower rows."""
    gpu, (side, length) = rows.backend, sorted((rows.rows, rows.width))
    if isinstance(gpu, Cuda) and digits.serves(gpu, side, length, side):
        return digits.DigitPasses(gpu)
    return Passes(gpu, Products.DOUBLE)


def kernel_passes(rows: Rows, multiply_adds: float, library_seconds: float) -> list[Passes]:
    """Return the Triton passes for these rows, once they would have repaid their start-up.

    The pass to be made has `multiply_adds` for each entry, and takes `library_seconds` otherwise.
    """
    gpu, mode = rows.backend, os.environ.get("GPUPCA_KERNELS") or "auto"
    if mode not in ("auto", "always", "never"):
        raise ValueError(f"GPUPCA_KERNELS={mode!r} is not known. Use auto, always or never.")
    if mode == "never" or not isinstance(gpu, Cuda):
        return []
    if mode == "auto" and _forgone[gpu] < STARTUP_SECONDS:
        of_entry = multiply_adds * gpu.costs.half + 6 * gpu.costs.byte
        of_entry += rows.is_sent * 4 * gpu.costs.sent_byte
        _forgone[gpu] += max(library_seconds - rows.rows * rows.width * of_entry, 0)
        if _forgone[gpu] < STARTUP_SECONDS:
            return []
    kernels = load_kernels(gpu)
    return [] if kernels is None else list(kernels.passes_for(rows))


@cache
def load_kernels(gpu: Cuda) -> Any:
    """Return the GPU's `Kernels`, or None where Triton is absent or cannot reach it."""
    if gpu.capability < OLDEST_FOR_TRITON or not (find_spec("torch") and find_spec("triton")):
        return None

    def load() -> Any:
        from gpupca.backends.kernels.passes import Kernels

        with gpu.launching():  # Beside CuPy, torch may be a build without CUDA.
            gpu.as_tensor(gpu.zeros((1,))).add(1)
        return Kernels(gpu)

    return None if CHECKS.fault(gpu, "Triton", load) else load()
