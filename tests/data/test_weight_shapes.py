"""`sample_weight` broadcasts, but only where it can be read in one way."""

import numpy as np
import pytest

from gpupca import PCA, IncrementalPCA
from tests.support.reference import assert_contract, with_deviations

X = with_deviations(120, [3, 2, 1]).astype(np.float32)


def weights_of(shape):
    return 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 4


@pytest.mark.parametrize(
    ("rows", "shape"),
    [((10, 12), (10, 1)), ((10, 12), (1, 12)), ((10, 12), (12,)), ((2, 5, 12), (5, 1))],
)
def test_weights_broadcast(library, rows, shape):
    given, weights = library.array(X.reshape(*rows, 3)), weights_of(shape)
    each = np.broadcast_to(weights, rows).ravel()
    for fit in (PCA(2).fit, IncrementalPCA(2).partial_fit):
        assert_contract(fit(given, sample_weight=library.array(weights)), X, each, library.host)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_weights_broadcast_over_dask_data(is_lazy):
    dask = pytest.importorskip("dask.array")
    given, weights = dask.from_array(X.reshape(10, 12, 3), (4, 5, 3)), weights_of((10, 1))
    convert = dask.from_array if is_lazy else np.asarray
    assert_contract(PCA(2).fit(given, sample_weight=convert(weights)), X, weights.repeat(12))
    with pytest.raises(ValueError, match="which axes"):
        PCA(2).fit(given, sample_weight=convert(weights[:, 0]))


@pytest.mark.parametrize(
    ("rows", "shape", "message"),
    [
        ((6, 6), (6,), r"\(6, 1\) for the first, or \(1, 6\) for the last"),
        ((6, 9), (6,), r"\(6, 1\) for the first\."),
        ((4, 4, 4), (4, 1), r"\(4, 1, 1\) for the first, or \(1, 4, 1\)"),
        ((6, 9), (54,), "one weight a row"),
        ((6, 9), (9, 6), "one weight a row"),
        ((6,), (6, 1), "one weight a row"),
        ((6,), (3,), "one weight a row"),
    ],
)
def test_weights_that_could_be_misread_are_refused(rows, shape, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(np.resize(X, (*rows, 3)), sample_weight=weights_of(shape))
