"""The choice among implementations of the passes: block loops, sparse, int8 digits and Triton."""

import os
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from typing import Any

from gpupca.backends import Array, MatmulPrecision, digits
from gpupca.backends.base import LARGE_BLOCK, even_slices
from gpupca.backends.checks import SELF_TESTS
from gpupca.backends.cuda import Cuda
from gpupca.data.matrix import Matrix
from gpupca.passes.blocks import Passes
from gpupca.passes.sparse import SparsePasses

OLDEST_FOR_TRITON = (8, 0)
# Importing Triton and compiling the kernels of a fit and a transform took 6 s on an empty cache.
STARTUP_SECONDS = 6.0
_forgone: dict[Cuda, float] = defaultdict(float)  # Seconds that the kernels would have saved.


def exact_passes(matrix: Matrix) -> Passes:
    """Return the fastest passes that have float64's accuracy on this matrix."""
    backend, (side, length) = matrix.backend, sorted((matrix.rows, matrix.width))
    if matrix.is_sparse:
        return SparsePasses(backend, MatmulPrecision.FLOAT64)
    may_take_digits = isinstance(backend, Cuda) and matrix.precision.is_low
    if may_take_digits and digits.serves(backend, side, length, side):
        return DigitPasses(backend, MatmulPrecision.FLOAT64)
    return Passes(backend, MatmulPrecision.FLOAT64)


def low_precision_passes(matrix: Matrix) -> list[Passes]:
    """Return the passes in less than float64 that the device offers for a fit of this matrix."""
    backend = matrix.backend
    if matrix.is_sparse:
        return []
    offered = [Passes(backend, each) for each in backend.low_precisions(matrix.reader.dtype)]
    if not backend.is_gpu:
        return offered
    seconds = min(passes.syrk_seconds(matrix) for passes in [*offered, exact_passes(matrix)])
    return [*kernel_passes(matrix, min(matrix.rows, matrix.width) / 2, seconds), *offered]


def kernel_passes(matrix: Matrix, multiply_adds: float, library_seconds: float) -> list[Passes]:
    """Return the Triton passes for this matrix, once they would have repaid their start-up.

    The pass to be made has `multiply_adds` for each entry, and takes `library_seconds` otherwise.
    """
    gpu, mode = matrix.backend, os.environ.get("GPUPCA_KERNELS") or "auto"
    if mode not in ("auto", "always", "never"):
        raise ValueError(f"GPUPCA_KERNELS={mode!r} is not known. Use auto, always or never.")
    if mode == "never" or not isinstance(gpu, Cuda):
        return []
    if mode == "auto" and _forgone[gpu] < STARTUP_SECONDS:
        of_entry = multiply_adds * gpu.costs.half + 6 * gpu.costs.byte
        of_entry += matrix.is_sent * 4 * gpu.costs.sent_byte
        _forgone[gpu] += max(library_seconds - matrix.rows * matrix.width * of_entry, 0)
        if _forgone[gpu] < STARTUP_SECONDS:
            return []
    kernels = load_kernels(gpu)
    return [] if kernels is None else list(kernels.passes_for(matrix))


@cache
def load_kernels(gpu: Cuda) -> Any:
    """Return the GPU's `Kernels`, or None where Triton is absent or cannot reach it."""
    if gpu.capability < OLDEST_FOR_TRITON or not (find_spec("torch") and find_spec("triton")):
        return None

    def load() -> Any:
        from gpupca.passes.kernels.passes import Kernels

        with gpu.launching():  # Beside CuPy, torch may be a build without CUDA.
            gpu.as_tensor(gpu.zeros((1,))).add(1)
        return Kernels(gpu)

    return None if SELF_TESTS.failure(gpu, "Triton", load) else load()


class DigitPasses(Passes):
    """The float64 passes over low-precision rows, with symmetric products from digits."""

    backend: Cuda

    def __init__(self, gpu: Any, matmul: MatmulPrecision) -> None:
        super().__init__(gpu, matmul)
        self.arithmetic = "int8 digits"

    def syrk_seconds(self, matrix: Matrix) -> float:
        side, length = sorted((matrix.rows, matrix.width))
        sending = matrix.is_sent * 4 * side * length * self.backend.costs.sent_byte
        return digits.seconds(self.backend, side, length, side) + sending

    def _blocks(
        self, matrix: Matrix, result_rows: int, are_views: bool = False, transposed: bool = False
    ) -> tuple[list[slice], int]:
        """Lengthen the blocks of a symmetric product, to hide its many launches."""
        blocks, _ = super()._blocks(matrix, result_rows, are_views, transposed)
        count = -(-matrix.rows * matrix.width // (4 * LARGE_BLOCK))
        is_symmetric = result_rows == (matrix.rows if transposed else matrix.width)
        if is_symmetric and count < len(blocks):
            blocks = even_slices(blocks[-1].stop, count)
        return blocks, 0

    def _block_moments(
        self, matrix: Matrix, rows: slice, shift: Array | None, diagonal: bool
    ) -> list[Array]:
        """Take the sums from the rounded rows too, or centring would leave a false component."""
        gpu, roots = self.backend, matrix.root_weights(rows, MatmulPrecision.FLOAT64)
        if diagonal:
            return super()._block_moments(matrix, rows, shift, diagonal)
        if roots is None and matrix.reader.dtype != "float64":  # The shift holds float32 values.
            single = None if shift is None else gpu.asarray(shift, "float32")
            block = matrix.block(rows, MatmulPrecision.FLOAT32, single)
        else:
            block = matrix.weighted_block(rows, shift)
        last = gpu.zeros((1, len(block))) + 1 if roots is None else roots.T
        products = digits.gram(gpu, block.T, last)
        sums, weight = products[-1, :-1], products[-1, -1]
        if roots is not None:  # Centring divides by the weight as given, not as rounded.
            sums = sums * gpu.xp.sqrt(gpu.xp.sum(roots * roots) / (weight + (weight == 0)))
        return [sums, products[:-1, :-1]]

    def _symmetric_product(self, block: Array) -> Array:
        return digits.gram(self.backend, block.T)
