"""Inputs on which one particular guard is all that keeps a fit within the contract."""

import numpy as np

from gpupca import PCA
from gpupca.backends.host import Host
from tests.support.libraries import ignore_launches
from tests.support.reference import assert_contract, with_deviations


def test_krylov_notices_products_that_are_coarser_than_they_state(monkeypatch):
    """A BLAS might multiply float32 with a 10-bit mantissa, as TF32 does."""
    ignore_launches(monkeypatch)

    def coarse_product(_, block, vectors):
        return block @ (vectors.astype(np.float16) if vectors.dtype == np.float32 else vectors)

    monkeypatch.setattr(Host, "product", coarse_product)
    X = with_deviations(3000, np.arange(1, 201) ** -1.0).astype(np.float32)
    pca = PCA(4, svd_solver="krylov").fit(X)
    assert_contract(pca, X)
    assert [attempt.arithmetic for attempt in pca.attempts_] == ["float32", "float64"]
