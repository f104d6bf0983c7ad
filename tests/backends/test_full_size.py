"""Whole calls at the benchmark's sizes, on torch's `meta` device: their plans, launches and memory.

That device holds no values, so what the host reads back is scripted as variances 1/i would give it.
"""

from dataclasses import replace

import numpy as np
import pytest

from gpupca import PCA
from gpupca.backends.checks import SELF_TESTS
from gpupca.solvers import accuracy, krylov, plan
from gpupca.solvers.eigen.subspace import Eigenpairs
from gpupca.solvers.sample import sample_stats

torch = pytest.importorskip("torch")

from gpupca.backends import pytorch  # noqa: E402
from tests.support import simulated_card  # noqa: E402
from tests.support.simulated_card import GEFORCE, H100, Card  # noqa: E402
from tests.support.tally import Tally, watch_reads  # noqa: E402

F32, BF16 = torch.float32, torch.bfloat16


class ScriptedCard(Card):
    processors = 132

    def __init__(self, capability, has_triton, shape, is_masked):
        super().__init__(capability, has_triton, "meta")
        self.rows, self.is_masked = shape[0], is_masked
        self.values = self.rows / np.arange(1, min(shape) + 1)

    def number(self, scalar):
        return 1.0

    def read(self, array):
        if array.ndim == 1:  # in a survey of masked rows, the totals of the mask come first
            totals = [self.rows, self.rows, 0, 1] if self.is_masked else []
            self.is_masked = False
            return np.r_[totals, np.zeros(len(array) - len(totals))]
        if len(array) > 5:  # eigenvectors
            return np.eye(*array.shape)
        zeros, sizes = np.zeros(array.shape[1]), self.values.sum() / array.shape[1]
        return np.array([zeros, zeros, zeros + sizes, zeros + sizes, zeros][: len(array)])

    def pairs(self, size, count):
        asymmetry = np.zeros((count + 8, count + 8))
        return Eigenpairs(self.values[: count + 8], self.zeros((size, count + 8)), False, asymmetry)


@pytest.fixture
def fitted(monkeypatch):
    def fit(shape, dtype, k, capability=H100, has_triton=True, is_masked=False, heavy_rows=0):
        if has_triton:
            simulated_card.interpret_kernels(monkeypatch, Card.core, real_shapes=True)
        card = ScriptedCard(capability, has_triton, shape, is_masked)
        monkeypatch.setenv("GPUPCA_KERNELS", "always" if has_triton else "never")
        variances = card.values / shape[0]

        def surveyed(*arguments):
            deviations = 3.7 if shape[0] > shape[1] else 2.8  # the largest of 4,096 or 128 rows
            trace, peak = variances.sum(), deviations * np.sqrt(variances.sum() / shape[1])
            dropped = variances[k:].sum()
            return replace(
                sample_stats(*arguments), shift_square=1.0, heavy_rows=heavy_rows,
                traces=(trace, trace), peaks=(peak, peak),
                dropped=dropped, last=2.5 * dropped / (len(variances) - k),
            )  # fmt: skip

        def iterated(backend, apply, size, count, *_, block, **__):
            apply(card.zeros((size, block)))
            return card.pairs(size, count)

        monkeypatch.setattr(pytorch, "on_device", lambda device: card)
        watch_reads(monkeypatch, card.read)
        monkeypatch.setattr(SELF_TESTS, "failure", lambda *_: "")
        monkeypatch.setattr(plan, "sample_stats", surveyed)
        monkeypatch.setattr(krylov, "krylov_eigenpairs", iterated)
        monkeypatch.setattr(
            accuracy, "top_eigenpairs", lambda b, m, t, n, **_: card.pairs(len(m), n)
        )
        X = torch.empty(shape, dtype=dtype, device="meta")
        mask = torch.empty(shape[0], dtype=torch.bool, device="meta") if is_masked else None
        with Tally(card, monkeypatch, runs_kernels=False) as tally:
            pca = PCA(k).fit(X, sample_weight=mask)
        return pca, X, tally

    return fit


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "options", "solver", "arithmetic", "most_launches"),
    [
        ((1_000_000, 768), F32, 128, {}, "covariance", "rounded float16", 140),
        ((4_000_000, 1024), BF16, 128, {}, "covariance", "16-bit as stored", 90),
        (
            (1_000_000, 768), BF16, 128, {"is_masked": True, "heavy_rows": 25_000},
            "covariance", "rounded float16", 260,
        ),
        ((100_000, 8192), F32, 64, {}, "krylov", "split float16", 140),
        ((2000, 200_000), F32, 50, {}, "gram", "rounded float16", 200),
    ],
)  # fmt: skip
def test_a_large_fit(fitted, shape, dtype, k, options, solver, arithmetic, most_launches):
    pca, X, tally = fitted(shape, dtype, k, **options)
    assert [(a.route, a.arithmetic) for a in pca.attempts_] == [(solver, arithmetic)]
    assert tally.launches <= most_launches
    assert tally.peak < 0.15 * X.nbytes
    assert tally.reads <= 3 or solver != "covariance"


def test_a_small_fit_is_not_worth_a_sample(fitted):
    pca, _, tally = fitted((4096, 768), F32, 16)
    assert (pca.arithmetic_, tally.reads) == ("float64", 2)
    assert tally.launches <= 30


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "arithmetic"),
    [
        (H100, (1_000_000, 768), F32, "float64"),
        (H100, (10_000_000, 1024), BF16, "16-bit as stored"),
        (GEFORCE, (1_000_000, 768), F32, "float32"),
    ],
)
def test_a_tall_fit_without_triton(fitted, capability, shape, dtype, arithmetic):
    pca, X, tally = fitted(shape, dtype, 128, capability, has_triton=False)
    assert pca.arithmetic_ == arithmetic
    assert tally.reads <= 3
    assert tally.flops < 0.65 * 2 * shape[0] * shape[1] ** 2
    assert tally.peak < X.nbytes / 10
    assert tally.flops / tally.launches > 2e8  # several microseconds of work for each launch


@pytest.mark.parametrize(
    ("shape", "k", "solver"), [((100_000, 8192), 64, "krylov"), ((2000, 200_000), 50, "gram")]
)
def test_large_widths_form_no_covariance_without_triton(fitted, shape, k, solver):
    pca, X, tally = fitted(shape, F32, k, has_triton=False)
    assert pca.solver_ == solver
    assert tally.peak < X.nbytes / 4


def test_a_large_transform_is_one_kernel(fitted):
    pca, X, tally = fitted((1_000_000, 768), F32, 128)
    for method, data in [(pca.transform, X), (pca.inverse_transform, X[:, :128])]:
        tally.kernels, tally.peak = [], tally.live
        before = tally.live
        with tally:
            result = method(data)
        assert tally.kernels == ["product_kernel"]
        assert tally.peak - before < 1.05 * result.nbytes
