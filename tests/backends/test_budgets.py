"""What whole calls may ask of a card: reads by the host, uploads and launches."""

import numpy as np
import pytest

from gpupca import PCA, IncrementalPCA, LinearAutoencoder, Whitening
from gpupca.backends.costs import Costs
from gpupca.solvers import accuracy
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402
from tests.support.tally import Tally, watch_reads  # noqa: E402

X = (with_deviations(6000, np.arange(1, 97) ** -0.5) + 0.1).astype(np.float32)
STATES = X.copy()
STATES[::24, 17] += 500
MASK = np.arange(6000) % 24 < 20
OVERHEAD = Costs.overhead


@pytest.fixture(params=["kernels", "cuBLAS"])
def card(request, monkeypatch):
    if request.param == "kernels":
        return simulated_card.install(simulated_card.H100, monkeypatch, has_triton=True)
    return simulated_card.install(simulated_card.GEFORCE, monkeypatch)


def second_call(call, card, monkeypatch):
    """The tally and result of a call, once the checks of a first use are behind it."""
    call()
    tally, solve = Tally(card, monkeypatch), accuracy.top_eigenpairs

    def uncounted(*arguments, **options):
        with tally.paused():
            return solve(*arguments, **options)

    monkeypatch.setattr(accuracy, "top_eigenpairs", uncounted)
    with tally:
        return tally, call()


@pytest.mark.parametrize("values", [X, STATES, X.astype(np.float16), X.astype(np.float64)])
@pytest.mark.parametrize("mask", [None, MASK])
def test_a_covariance_fit_reads_back_three_times(card, monkeypatch, values, mask):
    data, weights = torch.from_numpy(values), None if mask is None else torch.from_numpy(mask)
    pca = PCA(8, svd_solver="covariance")
    tally, _ = second_call(lambda: pca.fit(data, sample_weight=weights), card, monkeypatch)
    assert tally.reads <= 3
    assert len(pca.attempts_) == 1
    assert (pca.arithmetic_ == "float64") == (values.dtype == np.float64)
    assert bool(pca.attempts_[0].heavy_rows) == (values is STATES)
    assert_contract(pca, values, mask)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_neither_the_weights_nor_a_cholesky_go_to_the_host(card, monkeypatch, solver):
    data, weights, sizes = torch.from_numpy(X), torch.ones(6000) * 2, []
    pca = PCA(8, svd_solver=solver).fit(data, sample_weight=weights)
    watch_reads(monkeypatch, lambda a: sizes.extend(a.shape) or a.numpy(force=True))
    monkeypatch.setattr(np.linalg, "cholesky", lambda _: pytest.fail("a Cholesky on the host"))
    pca.fit(data, sample_weight=weights)
    assert max(sizes) <= X.shape[1]


@pytest.mark.parametrize("rows", [1, 6000])
@pytest.mark.parametrize(
    "model",
    [PCA(8), PCA(8, whiten=True), PCA(8, normalize=True), IncrementalPCA(8), Whitening(),
     LinearAutoencoder(2)],
    ids=repr,
)  # fmt: skip
def test_a_repeated_transform_uploads_nothing_and_reads_once(card, monkeypatch, model, rows):
    model.fit(torch.from_numpy(X[:1000]))
    data = torch.from_numpy(X[:rows])
    tally, _ = second_call(lambda: model.transform(data), card, monkeypatch)
    assert (tally.uploads, tally.reads) == (0, 1)
    if card.has_triton:
        assert tally.kernels == ["product_kernel"]
        assert tally.launches <= 3 or model.normalize


def test_a_wide_whitening_uploads_nothing_again(card, monkeypatch):
    data = torch.from_numpy(X[:10])
    model = Whitening(shrinkage=0.1).fit(data)
    tally, _ = second_call(lambda: model.transform(data), card, monkeypatch)
    assert (tally.uploads, tally.reads) == (0, 1)


def test_a_changed_model_does_not_use_the_map_that_was_sent(card):
    data, pca = torch.from_numpy(X), PCA(8)
    plain = pca.fit(data).transform(data[:50])
    white = pca.set_params(whiten=True).transform(data[:50])
    np.testing.assert_allclose(white * pca.explained_variance_.sqrt(), plain, atol=1e-5)
    doubled = pca.set_params(whiten=False).fit(2 * data).transform(2 * data[:50])
    np.testing.assert_allclose(doubled, 2 * plain, atol=1e-3)


def test_a_map_that_was_sent_in_inference_mode_serves_in_training(card):
    pca = PCA(2).fit(X.astype(np.float64))
    data = torch.from_numpy(X[:5]).double()
    with torch.inference_mode():
        pca.transform(data)
    pca.transform(data.requires_grad_())[:, 0].sum().backward()
    np.testing.assert_allclose(data.grad[0], pca.components_[0])


def test_partial_fit_of_small_batches_launches_a_handful(card, monkeypatch):
    monkeypatch.setattr(Costs, "overhead", OVERHEAD)
    pca, batches = IncrementalPCA(8), torch.from_numpy(np.tile(X, (8, 1))).split(240)
    with Tally(card, monkeypatch) as tally:
        for batch in batches:
            pca.partial_fit(batch)
    assert tally.launches <= 3 * len(batches)
    assert tally.reads == len(batches)
    assert_contract(pca, np.tile(X, (8, 1)))
    assert pca.arithmetic_ == "float64"


def test_partial_fit_of_large_batches_launches_a_handful(card, monkeypatch):
    monkeypatch.setattr(Costs, "overhead", OVERHEAD)
    batches = torch.from_numpy(np.tile(X[:, :32], (45, 1))).split(4096)
    tally, _ = second_call(lambda: IncrementalPCA(8).partial_fit(iter(batches)), card, monkeypatch)
    assert tally.launches <= 7 * len(batches)
    assert tally.reads == len(batches)
