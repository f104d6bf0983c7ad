"""The Triton kernels through the public API: in the interpreter with truncation, or on a GPU."""

import re
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, ClassicalMDS, Whitening, backends, select
from gpupca.backends.checks import SELF_TESTS
from gpupca.backends.costs import OTHER_GPUS
from gpupca.cli import main
from gpupca.passes.dispatch import load_kernels
from tests.support import tensor_cores
from tests.support.hard_inputs import HARD_INPUTS
from tests.support.reference import assert_contract, reference, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402
from tests.support.libraries import on_gpu, pytorch  # noqa: E402
from tests.support.simulated_card import A100, GEFORCE, H100  # noqa: E402

X = (with_deviations(3000, np.arange(1, 49) ** -0.5) + 0.1).astype(np.float32)
SIGNS = (np.sign(with_deviations(40_000, np.geomspace(1, 0.2, 32))) * 0.177).astype(np.float32)
STORED, ROUNDED, SPLIT = "16-bit as stored", "rounded float16", "split float16"


@pytest.fixture(params=["simulated", "gpu-torch"])
def card(request, monkeypatch):
    """A card that takes the kernels even for small input, with `array` to put values on it."""
    if request.param == "simulated":
        card = simulated_card.install(H100, monkeypatch, has_triton=True)
        library = pytorch("", "cpu")
    else:
        library = pytorch("", "cuda")
        on_gpu(library, monkeypatch)
        card = backends.backend_of(library.array(X[:1]))
    monkeypatch.setattr(card, "array", library.array, raising=False)
    yield card
    assert SELF_TESTS.failures() == []


def host(tensor):
    return tensor.numpy(force=True)


def assert_fit(card, values, k, arithmetic, weights=None, data=None, **options):
    """The fit takes that arithmetic at once, and it and its scores are within the contract."""
    data = card.array(values) if data is None else data
    pca = PCA(k, **options)
    scores = host(pca.fit_transform(data, sample_weight=weights))
    assert [attempt.arithmetic for attempt in pca.attempts_] == [arithmetic]
    expected = assert_contract(pca, values, weights, host)
    exact = (values.astype(np.float64) - expected.mean) / expected.scale @ host(pca.components_).T
    exact = np.nan_to_num(exact)
    assert_allclose(scores, exact, rtol=0, atol=1e-5 * np.abs(exact).max())
    return pca


@pytest.mark.parametrize(
    ("values", "k", "arithmetic"),
    [
        (X.astype(np.float16), 8, STORED),
        (X.astype(ml_dtypes.bfloat16), 8, STORED),
        (X[:, :41].astype(ml_dtypes.bfloat16), 8, ROUNDED),  # float16 holds these exactly
        (SIGNS, 3, ROUNDED),
        (X, 8, SPLIT),
        (X + 1e4, 8, SPLIT),
        ((X + 30).astype(np.float16), 8, SPLIT),
        (X * 1e12, 8, SPLIT),
        (X * 1e-12, 8, SPLIT),
        (SIGNS.T, 3, ROUNDED),
        (X.T, 8, SPLIT),
    ],
)
def test_each_precision(card, values, k, arithmetic):
    assert_fit(card, values, k, arithmetic, svd_solver="covariance" if len(values) > 99 else "gram")


@pytest.mark.parametrize("solver", ["covariance", "krylov", "gram"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_weights_and_masks_keep_the_kernels(card, solver, options):
    values = (X.T if solver == "gram" else X).copy()
    if options.get("standardize"):
        values *= np.geomspace(1e-5, 1e5, values.shape[1], dtype=np.float32)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], len(values))
    values[weights == 0, 7] = np.nan
    pca = assert_fit(card, values, 4, SPLIT, weights, svd_solver=solver, **options)
    assert pca.solver_ == solver


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("layout", ["columns", "some columns", "every other", "some tokens"])
def test_any_layout(card, layout, dtype):
    values = X.astype(dtype)
    views = {
        "columns": lambda a: a.T.contiguous().T,
        "some columns": lambda a: a[1:, 3:44],
        "every other": lambda a: torch.stack([a, a], dim=2)[..., 1],
        "some tokens": lambda a: a.reshape(100, 30, 48)[:, 1:],
    }
    data = views[layout](card.array(values))
    values = host(data.float()).astype(dtype)
    narrow = {"some tokens": STORED}.get(layout, ROUNDED)
    assert_fit(card, values, 8, SPLIT if dtype == np.float32 else narrow, data=data)


def test_many_blocks_and_tiles(card, monkeypatch):
    monkeypatch.setattr("gpupca.passes.kernels.passes.SMALL_WORKSPACE", 2**19)
    values = (with_deviations(2500, np.arange(1, 271) ** -0.5) + 0.1).astype(np.float32)
    pca = assert_fit(card, values, 130, SPLIT, svd_solver="covariance")
    scores = pca.transform(card.array(values[:300]))
    rebuilt = host(scores).astype(np.float64) @ host(pca.components_) + host(pca.mean_)
    assert_allclose(host(pca.inverse_transform(scores)), rebuilt, atol=1e-5 * np.abs(rebuilt).max())
    assert_fit(card, values.T[:130], 5, SPLIT, svd_solver="gram")


def test_offsets_past_two_billion_entries(card):
    """Only the rows that are used take memory, as the pages between them are never touched."""
    values, stride = X.astype(np.float16), 2**31 // 2800 // 16 * 16
    data = card.array(values).new_empty(len(X) * stride).as_strided(X.shape, (stride, 1))
    data.copy_(card.array(values))
    assert_fit(card, values, 4, ROUNDED, data=data)
    assert_fit(card, values.T, 4, SPLIT, data=data.T, svd_solver="gram")


def test_sizes_of_one(card):
    pca = PCA(1).fit(X)
    for rows in (X[:1], X[:50]):
        scores = pca.transform(card.array(rows))
        assert_allclose(host(scores), (rows - pca.mean_) @ pca.components_.T, atol=1e-5)
        rebuilt = host(scores) @ pca.components_ + pca.mean_
        assert_allclose(host(pca.inverse_transform(scores)), rebuilt, atol=1e-5)


def test_the_covariance_of_more_columns_than_are_surveyed(card, monkeypatch):
    monkeypatch.setattr("gpupca.solvers.sample.MOST_COLUMNS", 24)
    assert_fit(card, X, 4, SPLIT, svd_solver="covariance")


def test_random_rounding_repeats(card):
    first, second = (PCA(3).fit(card.array(SIGNS)) for _ in range(2))
    assert first.arithmetic_ == ROUNDED
    assert_array_equal(host(first.components_), host(second.components_))


def test_a_value_that_overflows_float16_is_noticed_and_redone(card):
    values = X.copy()
    values[1501, 9] = 1e5
    pca = PCA(4).fit(card.array(values))
    later = ["float32", "int8 digits"] if card.costs is OTHER_GPUS else ["float64"]
    assert [attempt.arithmetic for attempt in pca.attempts_] == [SPLIT, *later]
    assert "overflowed float16" in pca.attempts_[0].failure
    assert_contract(pca, values, host=host)


def test_a_column_that_underflows_float16_is_not_standardised_wrongly(card):
    values = X.copy()
    values[:, 9] = 0
    values[1501:1504, 9] = [1e-9, 3e-9, -7e-10]
    assert_contract(PCA(4, standardize=True).fit(card.array(values)), values, host=host)


def test_too_much_noise_moves_on_to_the_split_product(card, monkeypatch):
    monkeypatch.setattr("gpupca.solvers.sample._is_enough", lambda *_: True)
    pca = PCA(20).fit(card.array(X))
    assert [attempt.arithmetic for attempt in pca.attempts_] == [ROUNDED, SPLIT]
    assert "random rounding" in pca.attempts_[0].failure
    assert_contract(pca, X, host=host)


@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_inputs_with_no_prediction_to_spare_the_kernels(card, monkeypatch, case):
    monkeypatch.setattr("gpupca.solvers.sample._is_enough", lambda *_: True)
    values, k = case()
    assert_contract(PCA(min(k, 128)).fit(card.array(values)), values, host=host)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("values", [X, SIGNS, X.astype(np.float16)], ids=[SPLIT, ROUNDED, STORED])
def test_what_is_not_finite_is_refused(card, values, bad):
    pca, values = PCA(3).fit(card.array(values)), values.copy()
    values[1501, 9] = bad
    for method in (pca.fit, pca.transform):
        with pytest.raises(ValueError, match="row 1501, column 9"):
            method(card.array(values))


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e15, 1e30])
def test_scores_of_rows_of_any_size(card, size):
    pca, values = PCA(4, center=False).fit(X), X[:200] * np.float32(size)
    values[::2] *= 1e-6
    exact = values.astype(np.float64) @ pca.components_.T
    found = host(pca.transform(card.array(values)))
    assert_allclose(found, exact, rtol=0, atol=1e-5 * np.abs(exact).max())
    unit = host(pca.set_params(normalize=True).transform(card.array(values)))
    assert_allclose(unit, exact / np.linalg.norm(exact, axis=1, keepdims=True), atol=1e-5)


def test_whitening_mds_and_select_take_the_kernels(card, monkeypatch):
    values = with_deviations(6000, np.linspace(1, 0.6, 20)).astype(np.float32)
    whitening = Whitening().fit(card.array(values))
    assert whitening.explain() == f"covariance, {SPLIT} by Triton, 1 pass"
    white = host(whitening.transform(card.array(values)))
    assert_allclose(np.cov(white.T), np.eye(20), atol=1e-4)
    mds = ClassicalMDS(3).fit(card.array(values))
    assert SPLIT in mds.explain()
    assert_allclose(host(mds.eigenvalues_), reference(values).singular_values[:3] ** 2, rtol=1e-4)

    passes, tiers = type(load_kernels(card).split), []
    moments = passes.moments
    monkeypatch.setattr(passes, "moments", lambda p, *a: tiers.append(p.matmul) or moments(p, *a))
    chosen = select.by_recall(card.array(values), 0.6)
    assert tiers
    monkeypatch.undo()
    assert chosen == select.by_recall(values, 0.6)


def test_reducing_real_embeddings_from_the_command_line(card, monkeypatch, tmp_path, capsys):
    sample = next(files("gpupca").rglob("*.npy"))
    monkeypatch.setattr("gpupca.backends.lookup._find", lambda *_: card)
    # For so few rows, an H100 would take float64, and another GPU int8 digits.
    monkeypatch.setattr(type(card), "costs", OTHER_GPUS)
    monkeypatch.setattr("gpupca.backends.digits._is_faster", lambda *_: False)
    command = ["reduce", str(sample), "-k128", "-o", str(tmp_path / "out.npy"), "--device=cuda"]
    assert main([*command, "--dtype=float32"]) == 0
    assert re.search(rf"solver +covariance, {STORED} by Triton, 1 pass\n", capsys.readouterr().out)
    values = np.load(sample)
    exact = reference(values).scores(values, 128)
    assert_allclose(np.load(tmp_path / "out.npy"), exact, atol=1e-2 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("capability", "core"),
    [(H100, tensor_cores.HOPPER), (A100, tensor_cores.AMPERE), (GEFORCE, tensor_cores.AMPERE)],
)
def test_the_real_tile_shapes_under_the_harshest_truncation(monkeypatch, capability, core):
    card = simulated_card.install(capability, monkeypatch, True, core, real_shapes=True)
    monkeypatch.setattr(card, "array", pytorch("", "cpu").array, raising=False)
    assert_fit(card, np.abs(X[:2500]), 4, SPLIT, svd_solver="covariance")
    assert SELF_TESTS.failures() == []
