"""JAX's settings and transformations. The `library` fixture covers its results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA, KernelPCA, export
from tests.support.hard_inputs import mean_far_above_spread
from tests.support.pairwise import assert_near, embed, points, rbf
from tests.support.reference import assert_contract

jax = pytest.importorskip("jax")
X, K = mean_far_above_spread()


@pytest.fixture(autouse=True, params=[True, False], ids=["cpu", "accelerator"])
def place(request, monkeypatch):
    """CPU arrays are read through NumPy, unless they are sent down an accelerator's path."""
    from gpupca.backends.jax_arrays import on_device

    jax.config.update("jax_enable_x64", False)
    monkeypatch.setattr(on_device(jax.devices()[0]), "is_host", request.param)


def test_x64_may_change_between_calls():
    with jax.enable_x64(True):
        rows = jax.numpy.asarray(X.astype(np.float64))
        earlier = PCA(K).fit(rows)
        earlier.transform(rows)
    pca = PCA(K).fit(jax.numpy.asarray(X))
    expected = assert_contract(pca, X).scores(X, K)
    for model, given in [(pca, jax.numpy.asarray(X)), (earlier, jax.numpy.asarray(X)), (pca, rows)]:
        assert_allclose(model.transform(given), expected, atol=1e-5 * abs(expected).max())


def test_products_are_at_full_precision_whatever_the_default():
    from gpupca.backends import backend_of

    rows = jax.numpy.asarray(X)
    with jax.default_matmul_precision("bfloat16"):
        with backend_of(rows).scope():
            assert jax.config.jax_default_matmul_precision == "highest"
        assert_contract(PCA(K).fit(rows), X)
        assert jax.config.jax_default_matmul_precision == "bfloat16"


def test_nan_in_a_large_array_is_refused():
    pca = PCA(K).fit(X)
    with pytest.raises(ValueError, match="NaN at row 5, column 3"):
        pca.transform(jax.numpy.asarray(X).at[5, 3].set(np.nan))


def test_a_kernel_needs_no_write_into_an_array():
    with jax.enable_x64(True):
        model = KernelPCA(2, kernel="rbf", fit_inverse_transform=True)
        scores = model.fit_transform(jax.numpy.asarray(points()))
    assert_near(scores, embed(rbf(points(), points(), 0.25), 2)[1])


@pytest.mark.parametrize("transformation", [jax.jit, jax.grad])
def test_under_a_transformation_the_error_names_what_works(transformation):
    rows = jax.numpy.asarray(X[:50] - 2e4)
    pca = PCA(K).fit(rows)
    with pytest.raises(TypeError, match=r"export\.to_affine"):
        transformation(lambda x: pca.transform(x).sum())(rows)
    A, b = export.to_affine(pca)
    assert_allclose(jax.jit(lambda x: x @ A.T + b)(rows), pca.transform(rows), atol=1e-4)
