"""The passes over the data, made by kernels that have first been compared with float64."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from math import ceil
from typing import Any

import torch
from torch import Tensor

from gpupca.backends.arithmetic import KERNEL_BOUND, ROUNDING_NOISE, UNIT, MatmulPrecision
from gpupca.backends.base import Array, HostArray, even_slices
from gpupca.backends.checks import SELF_TESTS, AccuracyError
from gpupca.backends.cuda import Cuda
from gpupca.data.matrix import ALL, Matrix
from gpupca.moments.moments import Moments
from gpupca.passes.blocks import Affine, Passes
from gpupca.passes.kernels import reading
from gpupca.passes.kernels.operand import ALIGNMENT, LaunchError, Operand, shapes_for
from gpupca.passes.kernels.product import LONGEST_SUM, SplitVectors, multiply, power_of_two
from gpupca.passes.kernels.self_tests import SelfTest
from gpupca.passes.kernels.symmetric import SymmetricSum

ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Each column's absmax is scaled into [8, 16). A value 4,000 times as large still fits in float16,
# and one 64 times smaller keeps all the bits of its high and low parts.
PACKED_ABSMAX = 8.0
# Smaller values are subnormal in their low part, and err by an absolute 2**-25.
PACKED_FLOOR = 2.0**-25 / UNIT["float32"]
LONGEST_BLOCK = 2**30  # The kernels count rows in 32 bits, and only their offsets in 64.
# The workspace for a packed block and for its product's totals, as fractions of the input's size.
BLOCK_FRACTION, TOTALS_FRACTION = 0.06, 0.04
SMALL_WORKSPACE = 2**25  # bytes: the floor of either, so that small input needs few blocks
PASS_LAUNCHES = 24  # array operations in a pass over small input
MOST_SENT_ENTRIES = 2**24  # per block from the host, so that sending overlaps multiplying


class Kernels:
    """The kernel passes of one GPU."""

    def __init__(self, gpu: Cuda) -> None:
        self.gpu = gpu
        kinds = MatmulPrecision.STORED, MatmulPrecision.ROUNDED, MatmulPrecision.SPLIT
        self.stored, self.rounded, self.split = (KernelPasses(gpu, kind) for kind in kinds)

    def passes_for(self, matrix: Matrix) -> list[Passes]:
        whole, dtype = matrix.reader.whole, matrix.reader.dtype
        if dtype not in ITEMSIZES:
            return []
        if not matrix.is_sent:
            some = matrix.reader.read(slice(0, 1), ALL) if whole is None else whole
            if not self.gpu.is_plain(some):
                return []
        is_contiguous = matrix.is_sent or whole is None or self.gpu.is_contiguous(whole)
        if ITEMSIZES[dtype] == 2 and is_contiguous and matrix.width % ALIGNMENT == 0:
            return [self.stored, self.rounded, self.split]
        return [self.rounded, self.split]


class KernelPasses(Passes):
    """Passes by Triton. `matmul` is for symmetric products. The others use split float16."""

    def __init__(self, gpu: Cuda, matmul: MatmulPrecision, is_self_test: bool = False) -> None:
        super().__init__(gpu, matmul)
        self.gpu, self.shapes, self.bound = gpu, shapes_for(gpu.capability), KERNEL_BOUND
        self.processors, self.is_self_test, self.library = gpu.processors, is_self_test, "Triton"
        self.packed_bytes = {"STORED": 0, "ROUNDED": 2, "SPLIT": 4}[matmul.name]

    def _bytes_moved(self, matrix: Matrix) -> float:
        return ITEMSIZES[matrix.reader.dtype] + self.packed_bytes

    def _launches(self, matrix: Matrix) -> int:
        return PASS_LAUNCHES

    def _checked(
        self,
        job: str,
        matrix: Matrix,
        shift: Array | None,
        factors: Array | None = None,
        count: int = 0,
    ) -> AbstractContextManager[None]:
        """Return the context for a pass. `count` is its results a row, or 0 if it gives sums.

        Triton compiles a kernel anew for each dtype, memory order, optional argument and size
        of 1, so each such case has a self-test of its own.
        """
        whole = None if matrix.is_sent else matrix.reader.whole
        by_columns = whole is not None and min(whole.shape) > 1 and self.gpu.is_contiguous(whole.T)
        options = shift is not None, matrix.weights is not None, factors is not None, by_columns
        ones = matrix.rows == 1, matrix.width == 1, count == 1
        test = SelfTest(job, self.matmul, matrix.reader.dtype, *options, ones)
        return self._guarded(test.name, partial(self._try, test))

    @contextmanager
    def _guarded(self, name: str, check: Callable[[], None]) -> Iterator[None]:
        """Raise `AccuracyError` if the named code fails its check, or fails to launch."""
        with self.gpu.launching():
            if self.is_self_test:
                yield
                return
            if fault := SELF_TESTS.failure(self.gpu, name, check):
                raise AccuracyError(fault)
            try:
                yield
            except LaunchError as error:  # A shape that no self-test had may still fail to compile.
                raise AccuracyError(SELF_TESTS.disable(self.gpu, name, error.args[0])) from error
            except torch.OutOfMemoryError as error:
                if not self.gpu.release_cached_memory():
                    raise
                raise AccuracyError("torch had no memory for the kernels' workspace") from error

    def _try(self, test: SelfTest) -> None:
        passes = KernelPasses(self.gpu, self.matmul, is_self_test=True)
        passes.processors = 1  # One program then adds up all the rows, as on large input.
        try:
            test.run(passes)
        except LaunchError as error:
            raise error.args[0] from None

    def _tensor(self, vector: Array | None, dtype: str = "float32") -> Any:
        if vector is None:
            return None
        return self.gpu.as_tensor(self.gpu.asarray(vector, dtype)).contiguous()

    def _roots(self, matrix: Matrix, part: slice) -> Any:
        return self._tensor(matrix.weights and matrix.weights.roots[part])

    def _values(self, matrix: Matrix, part: slice, columns: slice = ALL) -> Tensor:
        values: Tensor = self.gpu.as_tensor(self.gpu.asarray(matrix.reader.read(part, columns)))
        return values

    def _workspace(self, matrix: Matrix, fraction: float) -> float:
        return max(
            fraction * matrix.rows * matrix.width * ITEMSIZES[matrix.reader.dtype], SMALL_WORKSPACE
        )

    def _gpu_blocks(
        self, matrix: Matrix, bytes_each: float, transposed: bool = False
    ) -> list[slice]:
        """Return slices of the rows or columns, for a pass that needs this many bytes an entry."""
        length, entries = matrix.width if transposed else matrix.rows, matrix.rows * matrix.width
        if matrix.is_sent or matrix.reader.whole is None:
            bytes_each += ITEMSIZES[matrix.reader.dtype]
        count = ceil(entries * bytes_each / self._workspace(matrix, BLOCK_FRACTION))
        sent_count = matrix.is_sent * ceil(entries / MOST_SENT_ENTRIES)
        return even_slices(length, max(count, sent_count, ceil(length / LONGEST_BLOCK)))

    def _row_blocks(
        self, matrix: Matrix, slices: list[slice], shift: Array | None, factors: Array | None = None
    ) -> Iterator[Operand]:
        shift, factors = self._tensor(shift), self._tensor(factors)
        for part in slices:
            yield Operand(self._values(matrix, part), shift, self._roots(matrix, part), factors)

    def _column_blocks(
        self, matrix: Matrix, slices: list[slice], shift: Array | None, factors: Array | None
    ) -> Iterator[Operand]:
        """Yield blocks of the rows of `Y.T`."""
        every = slice(0, matrix.rows)
        shift, factors, roots = (
            self._tensor(shift),
            self._tensor(factors),
            self._roots(matrix, every),
        )
        for part in slices:
            own_shift, own_factors = (None if v is None else v[part] for v in (shift, factors))
            yield Operand(self._values(matrix, every, part), own_shift, roots, own_factors).T

    # Moments

    def moments(
        self,
        matrix: Matrix,
        shift: Array | None,
        absmax: Array | None = None,
        diagonal: bool = False,
    ) -> Moments:
        if diagonal:
            with self._checked("column_moments", matrix, shift):
                blocks = self._row_blocks(matrix, self._gpu_blocks(matrix, 0), shift)
                parts = [reading.column_sums(block, self.shapes) for block in blocks]
                summed, squares = map(self.gpu.from_tensor, reduce(torch.add, parts))
                return self._as_moments(matrix, shift, summed, squares)
        with self._checked("moments", matrix, shift):
            slices = self._gpu_blocks(matrix, self.packed_bytes)
            blocks = self._row_blocks(matrix, slices, shift)
            if self.matmul is not MatmulPrecision.STORED:
                sums, squares, errors = self._packed(matrix, blocks, slices, self._tensor(absmax))
                return replace(self._as_moments(matrix, shift, sums, squares), **errors)
            total, sums = self._symmetric_sum(matrix, slices, matrix.width), []
            for block in blocks:
                total.add(block.values.contiguous()[None])
                sums.append(reading.column_sums(block, self.shapes)[0])
            results = reduce(torch.add, sums), total.matrix(torch.ones_like(sums[0]))
            return self._as_moments(matrix, shift, *map(self.gpu.from_tensor, results))

    def gram(
        self, matrix: Matrix, shift: Array | None, factors: Array | None, absmax: float
    ) -> Moments:
        with self._checked("gram", matrix, shift, factors):
            slices = self._gpu_blocks(matrix, self.packed_bytes, transposed=True)
            # This absmax is a bound, not an estimate, so it is scaled to the top of float16.
            bounds = self._tensor(self.gpu.zeros((matrix.rows,)) + absmax / 2**10)
            blocks = self._column_blocks(matrix, slices, shift, factors)
            _, squares, errors = self._packed(matrix, blocks, slices, bounds)
            return replace(self._as_moments(matrix, None, None, squares), **errors)

    def _symmetric_sum(self, matrix: Matrix, slices: list[slice], width: int) -> SymmetricSum:
        device, most_bytes = torch.device(self.gpu.name), self._workspace(matrix, TOTALS_FRACTION)
        return SymmetricSum(slices[0].stop, width, device, self.shapes, self.processors, most_bytes)

    def _packed(
        self, matrix: Matrix, blocks: Iterable[Operand], slices: list[slice], absmax: Tensor
    ) -> tuple[Array, Array, dict[str, Any]]:
        """Pack the blocks into float16, and return their sums, products and error terms.

        An overflow makes the diagonal infinite.
        """
        units = power_of_two(absmax) / PACKED_ABSMAX
        total, scale, bands = self._symmetric_sum(matrix, slices, len(units)), 1 / units, []
        is_split = self.matmul is MatmulPrecision.SPLIT
        for part, block in zip(slices, blocks, strict=True):
            scaled = block.times_columns(scale)
            planes, statistics = reading.pack(scaled, part.start, is_split, self.shapes)
            total.add(planes)
            bands.append(statistics)
            del planes  # Free them before the next are made.
        sums, inexact = torch.cat(bands, dim=1)
        units = units.double()
        squares, inexact = total.matrix(units), inexact.amax(0).double()
        floor = (inexact / UNIT["float32"]).clamp_(max=PACKED_FLOOR).mul_(units)
        sizes = torch.addcmul(squares.diagonal(), floor, floor, value=slices[-1].stop)
        noise = inexact.mul_(units).mul_(0.0 if is_split else ROUNDING_NOISE)
        sums = sums.sum(0, dtype=torch.float64).mul_(units)
        squares, sums, sizes, noise = map(self.gpu.from_tensor, (squares, sums, sizes, noise))
        return sums, squares, {"sums_of_squares": sizes, "noise": noise}

    def row_norms(self, matrix: Matrix, shift: Array | None) -> Array:
        matrix = replace(matrix, weights=None)
        with self._checked("row_norms", matrix, shift):
            blocks = self._row_blocks(matrix, self._gpu_blocks(matrix, 0), shift)
            lengths = torch.cat([reading.row_norms(block, self.shapes) for block in blocks])
            return self.gpu.from_tensor(lengths)

    # Products with a few vectors

    def transposed_product(
        self, matrix: Matrix, shift: Array | None, factors: Array | None, left: Array
    ) -> Array:
        with self._checked("transposed_product", matrix, shift, factors, left.shape[1]):
            vectors = SplitVectors.of(self._tensor(left, "float64"), self.shapes)
            slices = self._gpu_blocks(matrix, 4 * left.shape[1] / matrix.rows, transposed=True)
            blocks = self._column_blocks(matrix, slices, shift, factors)
            pieces = [multiply(block, vectors, None, self.shapes)[0] for block in blocks]
            return self.gpu.from_tensor(torch.cat(pieces))

    def scatter_product(
        self,
        matrix: Matrix,
        shift: Array | None,
        factors: Array | None,
        vectors: Array,
        offsets: Array,
        squares: bool = False,
    ) -> list[Array]:
        assert not squares
        with self._checked("scatter_product", matrix, shift, factors):
            right = SplitVectors.of(self._tensor(vectors, "float64"), self.shapes)
            offsets = self._tensor(offsets)
            width, count = vectors.shape
            images = offsets.new_zeros((width, count), dtype=torch.float64)
            sums = torch.zeros_like(images[0])
            # Bytes for four float32 copies of the scores, and a (p, k) sum for each LONGEST_SUM.
            slices = self._gpu_blocks(matrix, 16 * count / width + 4 * count / LONGEST_SUM)
            for block in self._row_blocks(matrix, slices, shift, factors):
                scores, _ = multiply(block, right, None, self.shapes)
                roots = block.row_factors
                scores -= offsets if roots is None else roots[:, None] * offsets
                sums += (scores if roots is None else roots[:, None] * scores).sum(0)
                left = SplitVectors.of(scores, self.shapes)
                images += multiply(block.T, left, None, self.shapes)[0]
            return [self.gpu.from_tensor(images), self.gpu.from_tensor(sums)]

    # Projection

    def prepare(self, affine: Affine) -> Affine:
        with self._guarded("The map of the project kernel", lambda: None):  # `project` tests it.
            prepared = super().prepare(affine)
            bias = self.gpu.zeros((prepared.size,)) if prepared.bias is None else prepared.bias
            return replace(prepared, centre=self._tensor(prepared.centre), bias=self._tensor(bias))

    def _prepared_linear(self, linear: HostArray) -> SplitVectors:
        return SplitVectors.of(self._tensor(linear, "float64").T, self.shapes)

    def project(
        self, matrix: Matrix, prepared: Affine, normalize: bool, dtype: str
    ) -> tuple[Array, float]:
        unweighted = replace(matrix, weights=None)
        with self._checked("project", unweighted, prepared.centre, None, prepared.size):
            is_whole = not matrix.is_sent and matrix.reader.whole is not None
            if normalize or matrix.weights or not (is_whole and matrix.width <= LONGEST_SUM):
                return super().project(matrix, prepared, normalize, dtype)
            # One kernel gives the scores, and the row norms and largest score that bound the error.
            scores, extremes = self._mapped(matrix, ALL, prepared)
            longest, peak = extremes.amax((0, 1, 3))
            norm_ratio = self.gpu.number(self.gpu.from_tensor(longest / peak))
            return self.gpu.from_tensor(scores), self._score_error(prepared, norm_ratio)

    def _mapped(self, matrix: Matrix, part: slice, prepared: Affine) -> tuple[Tensor, Tensor]:
        operand = Operand(self._values(matrix, part), prepared.centre)
        return multiply(operand, prepared.linear, prepared.bias, self.shapes)

    def _projection_blocks(self, matrix: Matrix, width: int) -> list[slice]:
        splits = -(-matrix.width // LONGEST_SUM)
        return self._gpu_blocks(matrix, 4 * width * (splits + 2) / matrix.width)

    def _scores(self, matrix: Matrix, part: slice, prepared: Affine) -> tuple[Array, Array]:
        scores, extremes = self._mapped(matrix, part, prepared)
        lengths = torch.linalg.vector_norm(extremes[:, 0, 0], dim=0)
        return self.gpu.from_tensor(scores), self.gpu.from_tensor(lengths)
