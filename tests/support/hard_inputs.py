"""Ordinary inputs on which a careless PCA is wrong. Each gives (X, k)."""

from importlib.resources import files

import ml_dtypes
import numpy as np

from tests.support.reference import with_deviations

SPREAD = np.linspace(3, 0.7, 20)


def single(X):
    return X.astype(np.float32)


def rng():
    return np.random.default_rng(7)


def mean_far_above_spread():
    return single(with_deviations(8000, SPREAD) + 2e4), 5


def mean_above_spread():
    return single(with_deviations(8000, SPREAD) + 70), 5


def constant_among_columns():
    X = single(with_deviations(8000, SPREAD))
    X[:, 11] = 987.654
    return X, 20


def seconds_since_1970():
    X = with_deviations(8000, SPREAD)
    X[:, 4] = 1.8e9 + np.arange(8000) / 512.3
    return X, 20


def million_rows():
    return single(with_deviations(1_000_000, [5, 2, 1]) + 150), 3


def dominant_direction():
    return single(with_deviations(6000, np.r_[3e4, SPREAD])), 6


def twelve_orders_of_magnitude():
    return with_deviations(9000, np.logspace(5, -7, 14)), 14


def wide_and_ill_conditioned():
    return with_deviations(3000, np.logspace(4, -7, 40)).T + 5, 30


def first_rows_far_away():
    X = with_deviations(30_000, SPREAD)
    X[:200] -= 5e3
    return single(X), 10


def slow_decay():
    return single(with_deviations(900, np.arange(1, 401) ** -0.5)), 24


def flat():
    return single(rng().standard_normal((700, 300))), 10


def twelve_tied_then_a_gap():
    left = np.linalg.qr(with_deviations(1200, np.ones(100)))[0]
    return single(left * np.r_[np.full(12, 50.0), np.linspace(9, 1, 88)]), 13


def rare_column():
    X = single(with_deviations(4000, np.arange(1, 65) ** -1.0))
    X[:, 40] = 0
    X[1234, 40] = 80
    return X, 2


def wide_far_from_origin():
    return single(rng().standard_normal((40, 5000)) - 500), 40


def low_rank():
    return single(rng().standard_normal((3000, 4)) @ rng().standard_normal((4, 48))), 10


def squares_overflow():
    return single(with_deviations(6000, SPREAD) * 2e18), 5


def squares_underflow():
    return single(with_deviations(6000, SPREAD) * 1e-23), 5


def float64_squares_underflow():
    return with_deviations(6000, SPREAD) * 1e-190, 5


def wide_float64_squares_underflow():
    return with_deviations(6000, SPREAD).T * 1e-190, 5


def signs():
    return single(np.sign(with_deviations(20_000, np.geomspace(1, 0.2, 32))) * 0.177), 12


def zeros_and_ones():
    return single(rng().random((20_000, 32)) < np.linspace(0.05, 0.95, 32)), 12


def half():
    return with_deviations(3000, np.geomspace(400, 1, 48)).astype(np.float16), 24


def brain_float_with_a_mean():
    return (with_deviations(4000, np.geomspace(2, 0.5, 32)) + 20).astype(ml_dtypes.bfloat16), 8


def sentence_embeddings():
    sample = next(path for path in files("gpupca").rglob("*.npy"))
    return single(np.load(sample)), 384


def massive_first_token():
    X = with_deviations(2400, np.arange(1, 97) ** -0.5)
    X[::24, 17] += 2500
    return single(X), 32


HARD_INPUTS = [
    mean_far_above_spread, mean_above_spread, constant_among_columns, seconds_since_1970,
    million_rows, dominant_direction, twelve_orders_of_magnitude, wide_and_ill_conditioned,
    first_rows_far_away, slow_decay, flat, twelve_tied_then_a_gap, rare_column,
    wide_far_from_origin, low_rank, squares_overflow, squares_underflow, float64_squares_underflow,
    wide_float64_squares_underflow, signs, zeros_and_ones, half, brain_float_with_a_mean,
    sentence_embeddings, massive_first_token,
]  # fmt: skip
