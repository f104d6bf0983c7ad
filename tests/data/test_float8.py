"""8-bit floats, in NumPy and torch."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpupca
from gpupca import PCA, IncrementalPCA
from gpupca.data.precision import FLOAT8
from tests.support.libraries import simulated
from tests.support.reference import assert_contract, with_deviations

IN_TORCH = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
NAMES = [*IN_TORCH, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
X = with_deviations(6000, 2 * 0.9 ** np.arange(20))


def rounded(values, name):
    return np.asarray(values).astype(getattr(ml_dtypes, name))


@pytest.mark.parametrize("name", NAMES)
def test_the_limits_are_those_of_ml_dtypes(name):
    limits, precision = ml_dtypes.finfo(name), FLOAT8[name]
    assert (precision.eps, precision.smallest_normal) == (
        float(limits.eps),
        float(limits.smallest_normal),
    )


@pytest.fixture(params=["cpu", "simulated", "gpu"])
def tensor(request, monkeypatch):
    torch = pytest.importorskip("torch")
    if request.param == "simulated":
        simulated("simulated", (8, 9), monkeypatch)
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("torch has no cuda device")
    device = "cuda" if request.param == "gpu" else "cpu"
    return lambda a: (
        torch.from_numpy(a.view(np.uint8)).to(device).view(getattr(torch, a.dtype.name))
    )


@pytest.mark.parametrize("name", NAMES)
def test_arrays_are_fitted_within_the_contract(name, tmp_path):
    rows = rounded(X, name)
    exact, pca = rows.astype(np.float32), PCA(3).fit(rows)
    expected = assert_contract(pca, exact).scores(exact, 3)
    pca.save(tmp_path / "model")
    scores = gpupca.load(tmp_path / "model").transform(rows)
    assert scores.dtype == np.float32
    assert_allclose(scores, expected, atol=1e-5 * abs(expected).max())
    assert_contract(IncrementalPCA(3).partial_fit(rows[:9]).partial_fit(rows[9:]), exact)
    assert pca.remove(rows, [0]).dtype == rows.dtype
    rows[7, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        pca.fit(rows)


@pytest.mark.parametrize("name", IN_TORCH)
def test_tensors_are_fitted_within_the_contract(name, tensor):
    rows = rounded(X, name).reshape(2, 3000, 20)[:, 1:]
    given, exact = tensor(rounded(X, name)).reshape(2, 3000, 20)[:, 1:], rows.astype(np.float32)
    pca = PCA(3).fit(given)
    expected = assert_contract(pca, exact, host=lambda t: t.numpy(force=True))
    scores = pca.transform(given)
    assert scores.device == given.device
    assert_allclose(scores.cpu(), expected.scores(exact, 3), atol=1e-4)
    without = pca.remove(given, [0])
    assert without.dtype == given.dtype
    truth = exact - expected.scores(exact, 1) * expected.components[0]
    assert_allclose(without.float().cpu(), truth, rtol=0.13, atol=1e-3)


def test_a_result_that_overflows_8_bits_is_refused_and_not_clipped(tensor):
    pca = PCA(1).fit(np.outer([-1, 0, 1], [1, -0.4]))
    with pytest.raises(ValueError, match="overflow float8_e4m3fn"):
        pca.remove(tensor(rounded([[448, 448]], "float8_e4m3fn")), [0])


@pytest.mark.parametrize("name", NAMES)
def test_rounding_is_noise_and_a_small_column_is_not(name):
    rng = np.random.default_rng(0)
    wide = rng.standard_normal((4000, 3)) @ rng.uniform(-1, 1, (3, 12))
    assert PCA().fit(rounded(wide, name)).rank_ == 3
    assert PCA().fit(rounded(rng.standard_normal((200, 12)), name)).rank_ == 12
    # A column as small as the others' rounding is mixed with it, and must outlive whitening.
    rows = rounded(wide, name)
    size = np.std(rows.astype(float) - wide)
    rows = np.c_[rows, rounded(max(size, 0.05) * rng.standard_normal(4000), name)]
    pca, column = PCA(whiten=True).fit(rows), rows[:, -1].astype(float)
    rebuilt = pca.inverse_transform(pca.transform(rows))[:, -1]
    assert np.var(rebuilt - column) < 0.05 * np.var(column)


def test_a_dtype_of_scales_is_refused():
    with pytest.raises(TypeError, match=r"float8_e8m0fnu.*Convert it to float32"):
        PCA(2).fit(rounded(abs(X), "float8_e8m0fnu"))
