"""The passes over the data, made by kernels that have first been compared with float64."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from math import ceil
from typing import Any

import torch
from torch import Tensor

from gpupca.backends.arithmetic import KERNEL_BOUND, ROUNDING_NOISE, UNIT, Products
from gpupca.backends.base import Array, HostArray, even_spans
from gpupca.backends.checks import CHECKS
from gpupca.backends.cuda import Cuda
from gpupca.backends.kernels import reading
from gpupca.backends.kernels.operand import LaunchError, Operand
from gpupca.backends.kernels.product import LONGEST_SUM, SplitVectors, multiply, power_of_two
from gpupca.backends.kernels.shapes import ALIGNMENT, shapes_for
from gpupca.backends.kernels.symmetric import SymmetricSum
from gpupca.backends.kernels.trials import Trial
from gpupca.backends.passes import Passes, PassRefused, PreparedMap, Squares, Stated
from gpupca.backends.rows import ALL, Rows

ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# A column's reach is scaled to between this and twice this. A value 4,000 times as large still
# fits in float16, and one 64 times smaller keeps all the bits of both its parts.
PACKED_REACH = 8.0
# Under this size, float16's spacing is no longer in proportion to the value: it errs by 2**-25.
PACKED_FLOOR = 2.0**-25 / UNIT["float32"]
LONGEST_SPAN = 2**30  # The kernels count rows in 32 bits, and only their offsets in 64.
# A block and the totals of its product take these shares of the input's size: a tenth in all.
BLOCK_SHARE, TOTALS_SHARE = 0.06, 0.04
SMALL_WORKSPACE = 2**25  # Either may take this many bytes, so that small input needs few blocks.
PASS_LAUNCHES = 24  # A pass on small input takes about this many array operations.
MOST_SENT_ENTRIES = 2**24  # Blocks this short were chosen so that sending and multiplying overlap.


class Kernels:
    """The kernel passes of one card."""

    def __init__(self, card: Cuda) -> None:
        self.card = card
        tiers = Products.STORED, Products.ROUNDED, Products.SPLIT
        self.stored, self.rounded, self.split = (KernelPasses(card, tier) for tier in tiers)

    def passes_for(self, rows: Rows) -> list[Passes]:
        whole, dtype = rows.reader.whole, rows.reader.dtype
        if dtype not in ITEMSIZES:
            return []
        if not rows.is_sent:
            some = rows.reader.read(slice(0, 1), ALL) if whole is None else whole
            if not self.card.suits_kernels(some):
                return []
        is_contiguous = rows.is_sent or whole is None or self.card.is_contiguous(whole)
        if ITEMSIZES[dtype] == 2 and is_contiguous and rows.width % ALIGNMENT == 0:
            return [self.stored, self.rounded, self.split]
        return [self.rounded, self.split]


class KernelPasses(Passes):
    """The kernel passes. Only symmetric products depend on `products`: the others are split."""

    library = "Triton"

    def __init__(self, card: Cuda, products: Products, on_trial: bool = False) -> None:
        super().__init__(card, products)
        self.card, self.shapes, self.bound = card, shapes_for(card.capability), KERNEL_BOUND
        self.processors, self.on_trial = card.processors, on_trial
        self.packed_bytes = {Products.STORED: 0, Products.ROUNDED: 2, Products.SPLIT: 4}[products]

    def bytes_moved(self, rows: Rows) -> float:
        return ITEMSIZES[rows.reader.dtype] + self.packed_bytes

    def launches(self, rows: Rows) -> int:
        return PASS_LAUNCHES

    def _checked(
        self,
        job: str,
        rows: Rows,
        shift: Array | None,
        factors: Array | None = None,
        count: int = 0,
    ) -> AbstractContextManager[None]:
        """Return the context for a pass. `count` is its results a row, or 0 if it gives sums.

        Triton compiles a kernel anew for each dtype, memory order, optional argument and size
        of 1, so each such case has a trial of its own.
        """
        whole = None if rows.is_sent else rows.reader.whole
        by_columns = whole is not None and min(whole.shape) > 1 and self.card.is_contiguous(whole.T)
        options = shift is not None, rows.weights is not None, factors is not None, by_columns
        ones = rows.rows == 1, rows.width == 1, count == 1
        trial = Trial(job, self.products, rows.reader.dtype, *options, ones)
        return self._guarded(trial.name, partial(self._try, trial))

    @contextmanager
    def _guarded(self, name: str, check: Callable[[], None]) -> Iterator[None]:
        """Raise `PassRefused` if the named code fails its check, or fails to launch."""
        with self.card.launching():
            if self.on_trial:
                yield
                return
            if fault := CHECKS.fault(self.card, name, check):
                raise PassRefused(fault)
            try:
                yield
            except LaunchError as error:  # A shape that no trial had may still fail to compile.
                raise PassRefused(CHECKS.condemn(self.card, name, error.args[0])) from error
            except torch.OutOfMemoryError as error:
                if not self.card.release_cached_memory():
                    raise
                raise PassRefused("torch had no memory for the kernels' workspace") from error

    def _try(self, trial: Trial) -> None:
        passes = KernelPasses(self.card, self.products, on_trial=True)
        passes.processors = 1  # One program then adds up all the rows, as on large input.
        try:
            trial.run(passes)
        except LaunchError as error:
            raise error.args[0] from None

    def _tensor(self, vector: Array | None, dtype: str = "float32") -> Any:
        if vector is None:
            return None
        return self.card.as_tensor(self.card.put(vector, dtype)).contiguous()

    def _roots(self, rows: Rows, span: slice) -> Any:
        return self._tensor(rows.weights and rows.weights.roots[span])

    def _values(self, rows: Rows, span: slice, columns: slice = ALL) -> Tensor:
        values: Tensor = self.card.as_tensor(self.card.put(rows.reader.read(span, columns)))
        return values

    def _workspace(self, rows: Rows, share: float) -> float:
        return max(share * rows.rows * rows.width * ITEMSIZES[rows.reader.dtype], SMALL_WORKSPACE)

    def _card_spans(self, rows: Rows, bytes_each: float, transposed: bool = False) -> list[slice]:
        """Return spans of the rows or columns, for a pass that needs this many bytes an entry."""
        length, entries = rows.width if transposed else rows.rows, rows.rows * rows.width
        if rows.is_sent or rows.reader.whole is None:
            bytes_each += ITEMSIZES[rows.reader.dtype]
        count = ceil(entries * bytes_each / self._workspace(rows, BLOCK_SHARE))
        sent_count = rows.is_sent * ceil(entries / MOST_SENT_ENTRIES)
        return even_spans(length, max(count, sent_count, ceil(length / LONGEST_SPAN)))

    def _row_blocks(
        self, rows: Rows, spans: list[slice], shift: Array | None, factors: Array | None = None
    ) -> Iterator[Operand]:
        shift, factors = self._tensor(shift), self._tensor(factors)
        for span in spans:
            yield Operand(self._values(rows, span), shift, self._roots(rows, span), factors)

    def _column_blocks(
        self, rows: Rows, spans: list[slice], shift: Array | None, factors: Array | None
    ) -> Iterator[Operand]:
        """Yield blocks of the rows of `Y.T`."""
        every = slice(0, rows.rows)
        shift, factors, roots = self._tensor(shift), self._tensor(factors), self._roots(rows, every)
        for span in spans:
            own_shift, own_factors = (None if v is None else v[span] for v in (shift, factors))
            yield Operand(self._values(rows, every, span), own_shift, roots, own_factors).T

    # Moments

    def moments(
        self, rows: Rows, shift: Array | None, reach: Array | None = None, diagonal: bool = False
    ) -> Squares:
        if diagonal:
            with self._checked("column_moments", rows, shift):
                blocks = self._row_blocks(rows, self._card_spans(rows, 0), shift)
                parts = [reading.column_sums(block, self.shapes) for block in blocks]
                summed, squares = map(self.card.from_tensor, reduce(torch.add, parts))
                return self._with_statement(squares, summed)
        with self._checked("moments", rows, shift):
            spans = self._card_spans(rows, self.packed_bytes)
            blocks = self._row_blocks(rows, spans, shift)
            if self.products is not Products.STORED:
                return self._packed_product(rows, blocks, spans, self._tensor(reach))
            total, sums = self._symmetric_sum(rows, spans, rows.width), []
            for block in blocks:
                total.add(block.values.contiguous()[None])
                sums.append(reading.column_sums(block, self.shapes)[0])
            matrix = total.matrix(torch.ones_like(sums[0]))
            matrix, summed = map(self.card.from_tensor, (matrix, reduce(torch.add, sums)))
            return self._with_statement(matrix, summed)

    def gram(self, rows: Rows, shift: Array | None, factors: Array | None, reach: float) -> Squares:
        with self._checked("gram", rows, shift, factors):
            spans = self._card_spans(rows, self.packed_bytes, transposed=True)
            # This reach is a true bound, so it needs no room for a larger value.
            reaches = self._tensor(self.card.zeros((rows.rows,)) + reach / 2**10)
            blocks = self._column_blocks(rows, spans, shift, factors)
            return replace(self._packed_product(rows, blocks, spans, reaches), sums=None)

    def _symmetric_sum(self, rows: Rows, spans: list[slice], width: int) -> SymmetricSum:
        device, most_bytes = torch.device(self.card.name), self._workspace(rows, TOTALS_SHARE)
        return SymmetricSum(spans[0].stop, width, device, self.shapes, self.processors, most_bytes)

    def _packed_product(
        self, rows: Rows, blocks: Iterable[Operand], spans: list[slice], reach: Tensor
    ) -> Squares:
        """Pack the blocks into float16 and multiply. An overflow makes the diagonal infinite."""
        units = power_of_two(reach) / PACKED_REACH
        total, scale, bands = self._symmetric_sum(rows, spans, len(units)), 1 / units, []
        is_split = self.products is Products.SPLIT
        for span, block in zip(spans, blocks, strict=True):
            scaled = block.times_columns(scale)
            planes, statistics = reading.pack(scaled, span.start, is_split, self.shapes)
            total.add(planes)
            bands.append(statistics)
            del planes  # Free them before the next are made.
        sums, inexact = torch.cat(bands, dim=1)
        units = units.double()
        matrix, inexact = total.matrix(units), inexact.amax(0).double()
        floor = (inexact / UNIT["float32"]).clamp_(max=PACKED_FLOOR).mul_(units)
        sizes = torch.addcmul(matrix.diagonal(), floor, floor, value=spans[-1].stop)
        noise = inexact.mul_(units).mul_(0.0 if is_split else ROUNDING_NOISE)
        sums = sums.sum(0, dtype=torch.float64).mul_(units)
        matrix, sums, sizes, noise = map(self.card.from_tensor, (matrix, sums, sizes, noise))
        return Squares(matrix, Stated(self.bound, sizes, noise), sums)

    def row_lengths(self, rows: Rows, shift: Array | None) -> Array:
        rows = replace(rows, weights=None)
        with self._checked("row_lengths", rows, shift):
            blocks = self._row_blocks(rows, self._card_spans(rows, 0), shift)
            lengths = torch.cat([reading.row_lengths(block, self.shapes) for block in blocks])
            return self.card.from_tensor(lengths)

    # Products with a few vectors

    def transposed_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, left: Array
    ) -> Array:
        with self._checked("transposed_product", rows, shift, factors, left.shape[1]):
            vectors = SplitVectors.of(self._tensor(left, "float64"), self.shapes)
            spans = self._card_spans(rows, 4 * left.shape[1] / rows.rows, transposed=True)
            blocks = self._column_blocks(rows, spans, shift, factors)
            pieces = [multiply(block, vectors, None, self.shapes)[0] for block in blocks]
            return self.card.from_tensor(torch.cat(pieces))

    def scatter_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, vectors: Array, offsets: Array
    ) -> tuple[Array, Array]:
        with self._checked("scatter_product", rows, shift, factors):
            right = SplitVectors.of(self._tensor(vectors, "float64"), self.shapes)
            offsets = self._tensor(offsets)
            width, count = vectors.shape
            images = offsets.new_zeros((width, count), dtype=torch.float64)
            sums = torch.zeros_like(images[0])
            # A row has its scores four times over, and each share of the rows has an image.
            spans = self._card_spans(rows, 16 * count / width + 4 * count / LONGEST_SUM)
            for block in self._row_blocks(rows, spans, shift, factors):
                scores, _ = multiply(block, right, None, self.shapes)
                roots = block.row_factors
                scores -= offsets if roots is None else roots[:, None] * offsets
                sums += (scores if roots is None else roots[:, None] * scores).sum(0)
                left = SplitVectors.of(scores, self.shapes)
                images += multiply(block.T, left, None, self.shapes)[0]
            return self.card.from_tensor(images), self.card.from_tensor(sums)

    # Projection

    def prepare(self, shift: HostArray, linear: HostArray, bias: HostArray) -> PreparedMap:
        with self._guarded("The map of the project kernel", lambda: None):  # `project` tests it.
            prepared = super().prepare(shift, linear, bias)
            shift, bias = self._tensor(prepared.shift), self._tensor(prepared.bias)
            return replace(prepared, shift=shift, bias=bias)

    def _prepared_linear(self, linear: HostArray) -> SplitVectors:
        return SplitVectors.of(self._tensor(linear, "float64").T, self.shapes)

    def project(
        self, rows: Rows, prepared: PreparedMap, normalize: bool, dtype: str
    ) -> tuple[Array, float]:
        unweighted = replace(rows, weights=None)
        with self._checked("project", unweighted, prepared.shift, None, prepared.width):
            is_whole = not rows.is_sent and rows.reader.whole is not None
            if normalize or rows.weights or not (is_whole and rows.width <= LONGEST_SUM):
                return super().project(rows, prepared, normalize, dtype)
            # One kernel makes the result, and also finds what the error depends on.
            scores, extremes = self._mapped(rows, ALL, prepared)
            longest, peak = extremes.amax((0, 1, 3))
            reach = self.card.number(self.card.from_tensor(longest / peak))
            return self.card.from_tensor(scores), self._score_error(prepared, reach)

    def _mapped(self, rows: Rows, span: slice, prepared: PreparedMap) -> tuple[Tensor, Tensor]:
        operand = Operand(self._values(rows, span), prepared.shift)
        return multiply(operand, prepared.linear, prepared.bias, self.shapes)

    def _projection_spans(self, rows: Rows, width: int) -> list[slice]:
        shares = -(-rows.width // LONGEST_SUM)
        return self._card_spans(rows, 4 * width * (shares + 2) / rows.width)

    def _scores(self, rows: Rows, span: slice, prepared: PreparedMap) -> tuple[Array, Array]:
        scores, extremes = self._mapped(rows, span, prepared)
        lengths = torch.linalg.vector_norm(extremes[:, 0, 0], dim=0)
        return self.card.from_tensor(scores), self.card.from_tensor(lengths)
