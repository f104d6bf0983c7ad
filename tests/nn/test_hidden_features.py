"""Whitening refuses a feature that the input resolves and the eigensolver does not."""

import copy

import pytest
import torch

from gpupca.nn import PCA, Whitening
from gpupca.nn.functional import pca, whiten
from tests.nn.references import assert_near, gradient, normal, svd_pca, weighted_sum

pytestmark = pytest.mark.filterwarnings("ignore:.*group_size")

REMEDY = "Standardise the features first"
WHITENERS = {
    "zca": lambda p: Whitening(p),
    "grouped zca": lambda p: Whitening(p, group_size=p // 2),
    "pca": lambda p: PCA(p, 3, whiten=True),
    "whiten": lambda p: whiten,
    "whiten without eps": lambda p: lambda x: whiten(x, 0),
}


def lopsided(n=1000, p=4, scale=1e9):
    x = normal(n, p)
    x[:, 1] *= scale
    return x


@pytest.mark.parametrize("name", WHITENERS)
@pytest.mark.parametrize("shape", [(1000, 4), (6, 20)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_hidden_feature_is_refused(name, shape, dtype):
    with pytest.raises(ValueError, match=f"Feature 0 .*{REMEDY}"):
        WHITENERS[name](shape[1])(lopsided(*shape).to(dtype))


@pytest.mark.parametrize("run", [PCA(3, 3, whiten=True), lambda x: whiten(x, 0)])
def test_a_timestamp_is_refused_until_it_is_standardised(run):
    x = normal(1000, 3)
    x[:, 0] = 1.7e9 + 1e8 * x[:, 0]
    with pytest.raises(ValueError, match=REMEDY):
        run(x)
    assert_near(run(x / x.std(0)).T.cov(), torch.eye(3), 1e-9)


@pytest.mark.parametrize("name", WHITENERS)
def test_every_scale_is_whitened_or_refused(name):
    refused = []
    for power in range(1, 24):
        try:
            white = WHITENERS[name](4)(lopsided(scale=10 ** (power / 2)))
        except ValueError:
            refused.append(power)
        else:
            assert_near(white.var(0), torch.ones(white.shape[1]), 0.01)
    assert refused == list(range(14, 24))


@pytest.mark.parametrize(
    "run", [whiten, lambda x: whiten(x, 0), Whitening(2), PCA(2, 2, whiten=True)]
)
@pytest.mark.parametrize("seed", range(4))
def test_two_close_features_are_whitened_or_refused(run, seed):
    common, apart = normal(2, 1000, 1, seed=seed)
    for power in range(1, 12):
        x = torch.cat([10**power * common, 10**power * common + apart], 1)
        if power < 7:
            assert_near(run(x).T.cov(), torch.eye(2), 0.04)
        elif power > 8:
            with pytest.raises(ValueError, match="A combination of features"):
                run(x)
        assert run(x[:, [0, 0]]).var(0).sum().item() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("name", WHITENERS)
def test_the_refusal_survives_compilation(name):
    torch.compiler.reset()
    fast = torch.compile(WHITENERS[name](4), fullgraph=True, backend="aot_eager")
    assert fast(normal(1000, 4)).isfinite().all()
    with pytest.raises(ValueError, match=REMEDY):
        fast(lopsided())


def test_one_problem_is_refused_under_vmap_and_beside_nan():
    x = torch.stack([normal(1000, 4) * torch.nan, normal(1000, 4), lopsided()])
    for run in (whiten, torch.func.vmap(whiten)):
        with pytest.raises(ValueError, match="problem 2"):
            run(x)


@pytest.mark.parametrize("name", ["zca", "pca"])
def test_a_refused_batch_changes_nothing_and_eval_never_refuses(name):
    layer = WHITENERS[name](4)
    state = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=REMEDY):
        layer(lopsided())
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    layer.load_state_dict(state | {"running_covariance": lopsided().T.cov()})
    assert layer.eval()(lopsided()).isfinite().all()


def test_results_that_the_error_does_not_reach_are_not_refused():
    x = lopsided()
    assert_near(PCA(4, 1, whiten=True)(x).var(0), torch.ones(1), 1e-9)
    assert_near(Whitening(4, group_size=1)(x).var(0), torch.ones(4), 1e-4)
    scores, expected = PCA(4, 4, steady=False)(x), svd_pca(x, 4)[3]
    assert_near(pca(x, 4).scores, expected, 1e-12)
    # The layer's covariance cannot tell the small components apart, but it keeps their span.
    assert_near(scores[:, 0], expected[:, 0], 1e-12)
    assert_near(scores[:, 1:].norm(dim=1), expected[:, 1:].norm(dim=1), 1e-6)


def test_a_feature_that_varies_only_by_rounding_is_not_refused():
    x = lopsided(p=2).float()
    x[:, 0] = 2.0**24 + 2 * (torch.arange(1000) % 2)
    assert_near(whiten(x, 0).var(0), torch.tensor([0, 1]), 1e-6)


@pytest.mark.parametrize("run", [Whitening(64), PCA(64, 16, whiten=True), whiten])
@pytest.mark.parametrize("n", [8, 500])
@pytest.mark.parametrize("largest", [1, 5000])
def test_dead_features_and_large_activations_still_train(run, n, largest):
    x = normal(n, 64)
    x[:, :4] *= largest
    x[:, 4:20] *= torch.logspace(-16, -1, 16)
    x[:, 20:24] = 0
    assert gradient(lambda x: weighted_sum(run(x)), x.float()).isfinite().all()
