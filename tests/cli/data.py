"""Rows with distinct variances, and their scores by a float64 SVD."""

from pathlib import Path

import numpy as np

from tests.support.search import decaying

X = decaying(600, 24)
ROWS = (np.random.default_rng(0).standard_normal((240, 8)) / np.arange(1, 9) + 3).astype("f4")


def expected_scores(rows, k, center=True):
    rows = rows.astype(float)
    rows = rows - rows.mean(axis=0) if center else rows
    axes = np.linalg.svd(rows, full_matrices=False)[2][:k]
    return rows @ axes.T * np.sign(axes[range(k), np.abs(axes).argmax(axis=1)])


def assert_scores(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == expected.shape
    assert np.abs(np.asarray(actual, float) - expected).max() <= tolerance * np.abs(expected).max()


def write_shards(rows=ROWS, count=3):
    Path("in").mkdir(exist_ok=True)
    for number, part in enumerate(np.split(rows, count)):
        np.save(f"in/s{number}.npy", part)


def snapshot():
    """Every file here, hidden ones too."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
