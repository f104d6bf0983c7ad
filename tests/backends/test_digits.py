"""Products from int8 digits, against float64, and the fits that take them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, Whitening
from gpupca.backends import backend_of, digits
from gpupca.backends.checks import SELF_TESTS
from tests.contract import search
from tests.support.libraries import LIBRARIES, with_digits
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402

RANDOM = np.random.default_rng(0)
STEEP = (with_deviations(9000, np.geomspace(1, 1e-4, 45)) + 3).astype(np.float32)


@pytest.fixture(params=[name for name in LIBRARIES if name.endswith("int8")])
def library(request, monkeypatch):
    yield LIBRARIES[request.param](request.param, monkeypatch)
    assert SELF_TESTS.failures() == []


@pytest.mark.parametrize("count", [5, 6])
@pytest.mark.parametrize("shape", [(1, 1, 1), (70, 33, 5), (3, 40_000, 2)])
def test_a_product_errs_by_its_last_digit(library, count, shape):
    rows, inner, columns = shape
    left = RANDOM.normal(size=(rows, inner)) * np.geomspace(1e-100, 1e100, rows)[:, None]
    right = RANDOM.normal(size=(inner, columns))
    operands = library.array(left), library.array(right)
    found = library.host(digits.matmul(backend_of(operands[0]), *operands, count))
    peaks = np.outer(np.abs(left).max(axis=1), np.abs(right).max(axis=0))
    assert (np.abs(found - left @ right) <= 32 * 256.0**-count * inner**0.5 * peaks).all()


def test_the_longest_sums_of_the_largest_digits_do_not_overflow(library):
    row = np.full((1, 150_000), -(126 + 128 / 255) / 127)
    row[:, ::10_000] = 1
    array = library.array(row)
    gpu = backend_of(array)
    for found in (digits.gram(gpu, array), digits.matmul(gpu, array, array.T)):
        assert_allclose(library.host(found), row @ row.T, rtol=1e-9)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("weights", [None, np.arange(9000) % 7 > 1, RANDOM.random(9000) * 1e60])
def test_fits_and_streams_of_a_steep_spectrum(library, weights, order):
    values = STEEP.copy(order)
    if weights is not None:
        values[weights == 0] = np.nan
        values *= 1e-10 if weights.max() > 1 else 1
    data, given = library.array(values), None if weights is None else library.array(weights)
    stream = IncrementalPCA()
    for rows in (slice(0, 5), slice(5, 4001), slice(4001, None)):
        stream.partial_fit(data[rows], sample_weight=None if given is None else given[rows])
    for model in (PCA().fit(data, sample_weight=given), stream):
        assert model.attempts_[0].arithmetic == "int8 digits"
        assert_contract(model, values, weights, library.host)


def test_whitening_and_wide_rows(library):
    whitening = Whitening().fit(library.array(STEEP))
    assert whitening.explain() == "covariance, int8 digits by cuBLAS, 1 pass"
    white = library.host(whitening.transform(library.array(STEEP)))
    assert_allclose(np.cov(white.T), np.eye(45), atol=1e-4)
    wide = PCA().fit(library.array(STEEP.T))
    assert (wide.solver_, wide.arithmetic_) == ("gram", "int8 digits")
    assert_contract(wide, STEEP.T, host=library.host)


def test_repeated_rows_beside_outliers_make_no_false_component(library):
    """Each outlier sets the unit of two columns, and the other rows are less than that unit."""
    outliers = np.kron(np.eye(100), [1, 0.7])
    small = np.outer(RANDOM.choice([-1, 1], 60_000), np.tile([1e-10, -0.75e-10], 100))
    values = np.vstack([outliers, small]).astype(np.float32)
    assert_contract(IncrementalPCA().fit(library.array(values)), values, host=library.host)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_refused(library, bad):
    values = np.tile(STEEP, (8, 1))
    values[70_000, 7] = bad
    for model in (PCA(), IncrementalPCA()):
        with pytest.raises(ValueError, match="row 70000, column 7"):
            model.fit(library.array(values))


def test_float64_rows_never_take_digits(library):
    assert PCA(3).fit(library.array(STEEP.astype(np.float64))).arithmetic_ == "float64"


@pytest.mark.filterwarnings("ignore:The distances are not Euclidean")
def test_kernel_pca_and_mds(library, monkeypatch):
    values = (with_deviations(2100, np.arange(1, 41) ** -0.5) + 5).astype(np.float32)
    values[7] = values[8]
    model = KernelPCA(20, kernel="rbf").fit(library.array(values))
    assert model.explain().startswith("subspace")
    assert "krylov" not in model.explain()
    peer = decomposition.KernelPCA(20, kernel="rbf", eigen_solver="arpack")
    scores = peer.fit_transform(values.astype(np.float64))
    assert_allclose(library.host(model.eigenvalues_), peer.eigenvalues_, rtol=1e-6)
    placed = library.host(model.transform(library.array(values[:99])))
    assert_allclose(abs(placed), abs(scores[:99]), atol=1e-5 * abs(scores).max())
    found = library.host(ClassicalMDS(3, metric="cosine").fit(library.array(values)).eigenvalues_)
    monkeypatch.undo()
    assert_allclose(found, ClassicalMDS(3, metric="cosine").fit(values).eigenvalues_, rtol=1e-6)


def test_a_wrong_int8_product_is_found_before_it_is_used(monkeypatch):
    monkeypatch.setattr(SELF_TESTS, "_verdicts", {})
    card = simulated_card.install(simulated_card.GEFORCE, monkeypatch, fresh=True)
    with_digits(None, monkeypatch)
    exact = card.int8_product
    card.int8_product = lambda left, right: exact(left, right).clamp(max=2**24)
    pca = PCA().fit(torch.from_numpy(STEEP))
    assert pca.arithmetic_ == "float64"
    assert "The int8 product is not used" in pca.explain()


@pytest.mark.parametrize("seed", range(60))
def test_a_random_case_is_within_the_contract(seed, monkeypatch):
    search.send_to_int8(monkeypatch)
    assert search.run(seed)[1] <= 1
