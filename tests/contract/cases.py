"""Seeded random inputs with the features that break a careless PCA."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = [np.float64, np.float64, np.float32, np.float32, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int64, np.uint64, np.int32, np.int16, np.int8, np.uint8, np.bool_]


@dataclass
class Case:
    X: np.ndarray
    weights: np.ndarray | None
    is_sparse: bool

    @property
    def is_low_precision(self):
        return self.X.dtype.name in ("float16", "bfloat16", "float32")


def draw(rng, most_rows=None):
    """A case. With `most_rows` it is small and has no weights, as the pairwise methods need."""
    rows, width = _shape(rng, most_rows)
    dtype = _pick(rng, FLOATS if rng.random() < 0.8 else INTEGERS)
    is_sparse = rng.random() < 0.2 and dtype not in (np.float16, ml_dtypes.bfloat16)
    X = _with_spectrum(rng, rows, width)
    if is_sparse:
        X *= rng.random(X.shape) < rng.uniform(0.02, 0.6, width)
    if rng.random() < 0.3:  # repeated rows
        X = X[rng.integers(0, min(_pick(rng, [2, 3, 10, rows // 2 + 2]), rows), rows)]
    if rng.random() < 0.25:  # heavy rows
        X[rng.random(rows) < _pick(rng, [0.002, 0.05])] *= 10 ** rng.uniform(0.5, 3.5)
    if rng.random() < 0.35:  # large means
        X += (rng.random(width) < _pick(rng, [0.1, 1])) * rng.normal(size=width) * _size(rng, 6)
    if rng.random() < 0.3:  # columns of very different scale
        X *= _size(rng, _pick(rng, [2, 6, 18]), width) ** (rng.random(width) < rng.random())
    if rng.random() < 0.2:  # zero rows
        X[rng.random(rows) < rng.uniform(0, 0.6)] = 0
    if rng.random() < 0.15:
        X[:, rng.integers(width)] = rng.normal()
    X = _stored(rng, X, dtype, is_sparse)
    return Case(X, None if most_rows or rng.random() < 0.6 else _weights(rng, rows), is_sparse)


def batch_ends(rng, rows):
    """Where to cut the rows into uneven batches, some of them empty."""
    return np.sort(rng.integers(0, rows + 1, _pick(rng, [1, 3, 12, 40])))


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _size(rng, orders, count=None):
    return 10 ** rng.uniform(0, orders, count)


def _shape(rng, most_rows):
    """Over 100,000 entries, the routes and the narrow arithmetic come into play."""
    if most_rows:
        return int(rng.integers(3, _pick(rng, [20, 120, most_rows]))), int(rng.integers(1, 30))
    small, tall, thin, wide, square = (
        [(3, 300), (1, 40)], [(2500, 8000), (16, 64)], [(20_000, 90_000), (2, 8)],
        [(8, 60), (2000, 5000)], [(400, 700), (200, 300)],
    )  # fmt: skip
    ranges = _pick(rng, [small, small, small, tall, tall, tall, thin, wide, wide, square])
    return tuple(int(rng.integers(*limits)) for limits in ranges)


def _with_spectrum(rng, rows, width):
    side = min(rows, width)
    order = np.arange(1.0, side + 1)
    values = _pick(rng, [
        order**-0.5,
        order**-2,
        np.ones(side),
        np.geomspace(1, 1 / _size(rng, 12), side),
        1.0 / (1 + order // rng.integers(2, 6)),  # ties
        1.0 * (order <= rng.integers(1, 6)),  # a low rank
    ])  # fmt: skip
    left = rng.standard_normal((rows, side))
    left = np.linalg.qr(left - left.mean(axis=0))[0] * rows**0.5
    X = left * values @ np.linalg.qr(rng.standard_normal((width, side)))[0].T
    return np.sign(X) if rng.random() < 0.05 else X


def _stored(rng, X, dtype, is_sparse):
    peak = np.abs(X).max() or 1.0
    if dtype is np.bool_:
        return X > 0
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        X = X if limits.min else np.abs(X)
        X = np.round(X / peak * min(_size(rng, 12), limits.max)).astype(dtype)
        is_timestamp = limits.bits == 64 and not is_sparse and rng.random() < 0.5
        return X + dtype(1_700_000_000_000_000_000) if is_timestamp else X
    most = 6e4 if dtype is np.float16 else 1e15
    return (X * min(most / peak, 1)).astype(dtype)


def _weights(rng, rows):
    weights = _pick(rng, [
        rng.random(rows) < 0.7,
        rng.integers(0, 5, rows),
        rng.uniform(0.5, 2, rows),
        np.exp(3 * rng.standard_normal(rows)),
    ])  # fmt: skip
    weights[:3] = np.maximum(weights[:3], 1)
    return weights
