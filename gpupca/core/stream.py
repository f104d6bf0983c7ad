"""One exact pass over batches of any sizes, in memory that does not depend on the rows."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.core.matrix import Matrix
from gpupca.core.model import overflow
from gpupca.core.moments import Moments
from gpupca.core.precision import Precision, coarser
from gpupca.core.triangle import Triangle

Summary: TypeAlias = Moments | Triangle

WORTH_SUMMARISING = 1024  # rows; a merge costs as much as a few hundred
LARGEST = 1e145


def summarise(matrix: Matrix) -> Summary:
    """One pass cannot move to a safer route afterwards, so it takes the safe one."""
    with matrix.scope():
        if matrix.precision.is_narrow:
            return Moments.of(matrix, Products.DOUBLE)
        triangle = Triangle.of(matrix)
        _refuse_huge(
            triangle.backend,
            triangle.backend.xp.concat([triangle.factor[:, 1:], triangle.shift[None, :]]),
        )
        return triangle


def _refuse_huge(backend: Backend, values: Array) -> None:
    """Squares that overflow would spoil the rows already seen. Narrower dtypes cannot have them."""
    if not float(backend.to_host(backend.xp.max(backend.xp.abs(values)))) < LARGEST:
        raise overflow("The variances", "float64")


def merge(first: Summary, second: Summary) -> Summary:
    """The summary of both, on the first one's backend."""
    with first.backend.scope():
        second = second.to(first.backend)
        if isinstance(first, Triangle) and isinstance(second, Triangle):
            return first.merge(second)
        left, right = (s.moments() if isinstance(s, Triangle) else s for s in (first, second))
        return left.merge(right)


@dataclass(frozen=True)
class _Pending:
    """A copy of a small batch, and those before it."""

    rows: Array
    weights: HostArray
    precision: Precision
    backend: Backend
    earlier: "_Pending | None"


@dataclass(frozen=True)
class Stream:
    """The rows seen so far. It is immutable, so a batch that fails loses nothing."""

    weight: float = 0.0
    count: int = 0
    _summary: Summary | None = None
    _pending: _Pending | None = None
    _pending_rows: int = 0

    @classmethod
    def of(cls, summary: Summary | None) -> "Stream":
        return cls() if summary is None else cls(summary.weight, summary.count, summary)

    def __reduce__(self) -> tuple[Any, ...]:
        summary = self.summary()
        return Stream.of, (None if summary is None else summary.to(HOST),)

    def with_batch(self, matrix: Matrix) -> "Stream":
        if matrix.count == 0:
            return self
        enough, wide = max(WORTH_SUMMARISING, matrix.width), matrix.backend.wide
        with matrix.scope():
            matrix.refuse_non_finite()
            if matrix.rows >= enough:
                return self.with_summary(summarise(matrix))
            engine = matrix.backend.engine(Products.DOUBLE)
            everything = slice(0, matrix.rows)
            rows = engine.dense(matrix.block(everything, Products.DOUBLE))
            rows = wide.xp.astype(rows, rows.dtype, copy=True)  # the caller may reuse its buffer
            if not matrix.precision.is_narrow:
                _refuse_huge(wide, engine.dense(matrix.weighted_block(everything, Products.DOUBLE)))
        weights = np.ones(matrix.rows) if matrix.weights is None else matrix.weights
        stream = self.flushed() if self._pending and self._pending.backend is not wide else self
        stream = replace(
            stream,
            weight=self.weight + matrix.weight,
            count=self.count + matrix.count,
            _pending=_Pending(rows, weights, matrix.precision, wide, stream._pending),
            _pending_rows=stream._pending_rows + matrix.rows,
        )
        return stream.flushed() if stream._pending_rows >= enough else stream

    def with_summary(self, summary: Summary | None) -> "Stream":
        """These rows too. The joint summary lives where the new one does."""
        if summary is None:
            return self
        weight, count = self.weight + summary.weight, self.count + summary.count
        joint = summary if self._summary is None else merge(summary, self._summary)
        return replace(self, weight=weight, count=count, _summary=joint)

    def _pending_matrix(self) -> Matrix | None:
        batches, batch = [], self._pending
        while batch is not None:
            batches.append(batch)
            batch = batch.earlier
        if not batches:
            return None
        backend = batches[0].backend
        precision = reduce(coarser, (batch.precision for batch in batches))
        with backend.scope():
            matrix = Matrix.of(backend.xp.concat([b.rows for b in batches]), backend, precision)
        weights = np.concatenate([batch.weights for batch in batches])
        return matrix if (weights == 1).all() else replace(matrix, weights=weights)

    def all_rows(self) -> Matrix | None:
        """The rows themselves, while they are too few to have been summarised."""
        return self._pending_matrix() if self._summary is None else None

    def flushed(self) -> "Stream":
        matrix = self._pending_matrix()
        return self if matrix is None else Stream.of(self._summary).with_summary(summarise(matrix))

    def summary(self) -> Summary | None:
        """None until a row has been seen."""
        return self.flushed()._summary
