import copy
import io
import math
import warnings

import pytest
import torch
from torch.autograd import gradcheck
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from gpupca.nn import PCA, Whitening, affine
from tests.nn.references import (
    assert_near,
    gradient,
    normal,
    svd_pca,
    turned,
    weighted_sum,
    with_spreads,
    zca,
)

SPREADS = [5, 3, 2, 1, 0.5, 0.2]
BATCHES = [with_spreads(n, SPREADS, seed=n) + n / 10 for n in (20, 33, 12)]
LAYERS = {
    "pca": lambda **options: PCA(6, 3, **options),
    "white pca": lambda **options: PCA(6, 3, whiten=True, **options),
    "unsteady pca": lambda **options: PCA(6, 3, steady=False, **options),
    "zca": lambda **options: Whitening(6, **options),
    "grouped zca": lambda **options: Whitening(6, group_size=3, **options),
}


@pytest.fixture(params=LAYERS)
def make(request):
    return LAYERS[request.param]


def trained(layer):
    for batch in BATCHES:
        layer(batch)
    return layer


def expected_output(layer, x):
    if isinstance(layer, Whitening):
        return torch.cat([zca(group) for group in x.split(layer.group_size, dim=1)], dim=1)
    _, _, variances, scores = svd_pca(x, layer.n_components)
    return scores / variances.sqrt() if layer.whiten else scores


def assert_same_state(layer, other):
    torch.testing.assert_close(layer.state_dict(), other.state_dict(), rtol=1e-12, atol=1e-12)


def test_training_uses_all_rows_of_the_batch(make):
    layer, x = make(), BATCHES[0]
    assert_near(layer(x.view(4, 5, 6)), expected_output(layer, x).view(4, 5, -1), 1e-10)


@pytest.mark.parametrize(
    "make", [lambda m: Whitening(6, eps=0, momentum=m), lambda m: PCA(6, 3, momentum=m)]
)
@pytest.mark.parametrize("momentum", [0.01, 0.1, 1])
@pytest.mark.parametrize("count", [1, 3])
def test_running_statistics_average_the_batches_alone(make, momentum, count):
    layer, batches = make(momentum), [1e-12 * batch for batch in BATCHES[:count]]
    for batch in batches:
        layer(batch)
    weights = (1 - momentum) ** torch.arange(count, dtype=torch.float64).flip(0)
    pairs = list(zip(weights / weights.sum(), batches, strict=True))
    assert_near(layer.running_mean, sum(w * x.mean(0) for w, x in pairs), 1e-12)
    assert_near(layer.running_covariance, sum(w * x.T.cov() for w, x in pairs), 1e-12)
    assert layer.num_batches_tracked == count


def test_a_momentum_of_zero_freezes_the_statistics():
    layer = trained(Whitening(6))
    before, layer.momentum = layer.running_covariance.clone(), 0
    assert torch.equal(trained(layer).running_covariance, before)


@pytest.mark.parametrize("options", [{}, {"steady": False}, {"whiten": True}])
def test_variances_show_a_collapse_from_the_first_batch(device, options):
    layer = PCA(6, 4, device=device, dtype=torch.float16, **options)
    for seed in range(2):
        layer(with_spreads(50, [0.05, 0.04, 0, 0, 0, 0], seed=seed).float().to(device))
        assert (layer.variances.dtype, layer.variances.device.type) == (torch.float32, device)
        assert_near(layer.variances.cpu(), torch.tensor([0.05, 0.04, 0, 0]) ** 2, 1e-5)


@pytest.mark.filterwarnings("ignore:.*group_size")
@pytest.mark.parametrize("offset", [0, 1e6])
def test_no_momentum_gives_the_fit_of_all_rows(make, offset):
    layer, rows = make(momentum=None), torch.cat(BATCHES) + offset
    layer(rows[:2], mask=torch.tensor([1, 0]))
    for batch in rows[1:].split([19, 33, 12]):
        layer(batch)
    output, expected = layer.eval()(rows), expected_output(layer, rows)
    if isinstance(layer, PCA):
        expected *= (output * expected).sum(0).sign()
    assert_near(output, expected, 1e-8)


def test_eval_is_fixed_and_never_solves(make, monkeypatch):
    layer = trained(make()).eval()
    before = copy.deepcopy(layer)
    monkeypatch.delattr(torch.linalg, "eigh")
    x = BATCHES[0]
    assert_near(layer(x[:1]), layer.eval()(x)[:1], 1e-12)
    assert layer(x[:0]).shape == (0, layer(x).shape[1])
    assert_same_state(layer, before)


def test_eval_follows_buffers_that_a_weight_average_writes(make):
    student = make()
    teacher = AveragedModel(student).eval()
    teacher.update_parameters(trained(student))
    assert_near(teacher(BATCHES[0]), student.eval()(BATCHES[0]), 1e-12)


def test_inference_mode_leaves_the_layer_usable(make):
    layer = trained(make())
    with torch.inference_mode():
        expected = layer.eval()(BATCHES[0])
        assert torch.equal(copy.deepcopy(layer)(BATCHES[0]), expected)
    assert gradcheck(layer, BATCHES[0][:2].clone().requires_grad_())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_gradients(make, training, masked):
    layer = trained(make()).train(training)
    mask = torch.tensor([1, 1, 0, 2, 1, 1, 1, 0, 1, 1]) if masked else None
    # Each pass in training moves the basis of a steady layer, so each starts from a copy.
    x = normal(10, 6).requires_grad_()
    assert gradcheck(lambda x: copy.deepcopy(layer)(x, mask), x, fast_mode=True)


@pytest.mark.parametrize("spreads", [[3, 3, 1, 1], [3, 3 + 1e-9, 0, 0], [3, 2, 1, 1]])
@pytest.mark.parametrize("whiten", [False, True])
def test_distances_between_scores_have_the_right_gradient_at_ties(spreads, whiten):
    def products(x):
        scores = PCA(4, 2, whiten=whiten, steady=False)(x)
        return scores @ scores.T

    assert gradcheck(products, with_spreads(6, spreads).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_whitens_to_zero(dtype):
    layer, x = PCA(4, 4, whiten=True, momentum=None), with_spreads(50, [3, 2, 0, 0]).to(dtype)
    assert gradient(lambda x: weighted_sum(layer(x)), x).abs().max() < 10
    for training in (True, False):
        scores = layer.train(training)(x)
        assert_near(scores[:, :2].double().var(0), torch.ones(2), 2e-2)
        assert not scores[:, 2:].any()


def test_masked_rows_are_ignored_whatever_they_hold(make):
    layer, plain = make(), make()
    mask = (torch.arange(20) % 4 > 0).view(4, 5)
    x = BATCHES[0].view(4, 5, 6).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    rows = x.detach()[mask].requires_grad_()
    output, expected = layer(x, mask), plain(rows)
    (weighted_sum(output[mask]) + output[~mask].sum() + weighted_sum(expected)).backward()
    assert_near(output[mask], expected, 1e-12)
    assert_near(x.grad[mask], rows.grad, 1e-10)
    assert not output[~mask].any()
    assert not x.grad[~mask].any()
    assert_same_state(layer, plain)


def test_a_mask_counts_repeats(make):
    x, counts = BATCHES[0], torch.arange(20) % 3 + 1
    repeated = make()(x.repeat_interleave(counts, 0))
    assert_near(make()(x, counts).repeat_interleave(counts, 0), repeated, 1e-10)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_batch_that_is_not_finite_shows_but_is_not_tracked(make, momentum, bad):
    layer = trained(make(momentum=momentum))
    before = copy.deepcopy(layer)
    x = BATCHES[0].clone()
    x[3, 1] = bad
    assert layer(x).isnan().any()
    assert gradient(lambda x: weighted_sum(layer(x)), x).isnan().any()
    assert_same_state(layer, before)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_of_only_padding_changes_nothing(make, momentum):
    layer = make(momentum=momentum)
    assert not gradient(lambda x: layer(x, torch.zeros(20)).sum(), BATCHES[0]).any()
    assert_same_state(layer, make(momentum=momentum))


def test_signs_survive_a_full_turn_and_an_odd_batch():
    layer, x = PCA(2, 2, steady=False), with_spreads(20, [3, 1])
    first = layer(x)
    for step in range(1, 41):
        angle = step * math.pi / 20
        layer(turned(x, angle + math.pi / 2))
        for _ in range(3):
            assert_near(layer(turned(x, angle)), first, 1e-10)


@pytest.mark.parametrize("steady", [False, True])
def test_eval_has_the_signs_of_training(steady):
    layer, x = PCA(2, 2, momentum=1, steady=steady), with_spreads(20, [3, 1])
    for step in range(12):
        batch = turned(x, step * math.pi / 6)
        assert_near(layer.train()(batch), layer.eval()(batch), 1e-10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("on_meta", [False, True])
def test_state_dict_round_trips(make, training, on_meta):
    layer, file = trained(make()), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    with torch.device("meta" if on_meta else "cpu"):
        loaded = make().train(training)
    loaded.load_state_dict(torch.load(file), assign=on_meta)
    assert torch.equal(loaded(-BATCHES[0]), layer.train(training)(-BATCHES[0]))
    assert_same_state(loaded, layer)


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        torch.nn.Module.half,
        torch.nn.Module.float,
        lambda model: model.to("cpu", torch.bfloat16),
        lambda model: model.type(torch.float16),
    ],
)
def test_conversions_leave_the_statistics_alone(make, convert):
    layer, model = trained(make()).eval(), convert(torch.nn.Sequential(trained(make())).eval())
    assert_same_state(model[0], layer)
    assert torch.equal(model(BATCHES[0].half()), layer(BATCHES[0].half()))


def test_moving_takes_every_buffer_and_training_reads_nothing_back(make):
    layer = make().to("meta", torch.float16)
    assert {buffer.device.type for buffer in layer.buffers()} == {"meta"}
    assert layer.running_covariance.dtype == torch.float64
    x = torch.empty(20, 6, device="meta", requires_grad=True)
    layer(x, torch.ones(20, device="meta")).sum().backward()
    assert x.grad.shape == x.shape
    layer.to_empty(device="cpu").reset_parameters()
    assert_same_state(layer, make())


def test_eval_without_float64_keeps_a_large_mean(make, monkeypatch):
    layer, x = make(momentum=None), (BATCHES[0] + 1e5).float()
    expected = layer(x)
    layer.eval()
    monkeypatch.setattr(affine, "float64_device", lambda device: torch.device("meta"))
    with torch.autocast("cpu"):
        assert_near(layer(x), expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
def test_autocast_changes_nothing(make, dtype, training):
    layer, plain = trained(make()).train(training), trained(make()).train(training)
    x = (BATCHES[0] * 300).to(dtype)  # Its squares overflow float16.
    with torch.autocast("cpu", dtype=dtype):
        output = layer(x)
        grad = gradient(lambda x: weighted_sum(layer(x)), x)
    assert output.dtype == dtype
    assert_near(output, plain(x.double()), torch.finfo(dtype).eps)
    assert_near(grad, gradient(lambda x: weighted_sum(plain(x)), x.double()), 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_output_can_be_overwritten(make, dtype):
    x = BATCHES[0].to(dtype)
    grad = gradient(lambda x: make()(x).relu_().sum(), x)
    assert torch.equal(grad, gradient(lambda x: make()(x).relu().sum(), x))


def test_two_forward_passes_before_one_backward(make):
    layer, alone = make(), make()
    inputs = [batch.clone().requires_grad_() for batch in BATCHES]
    sum(weighted_sum(layer(x)) for x in inputs).backward()
    for x in inputs:
        assert_near(x.grad, gradient(lambda x: weighted_sum(alone(x)), x), 1e-12)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_tracks_a_batch_once(make, reentrant):
    layer, plain = make(), make()
    for batch in BATCHES:
        grad = gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant).sin().sum(), batch)
        assert_near(grad, gradient(lambda x: plain(x).sin().sum(), batch), 1e-12)
    assert_same_state(layer, plain)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("k", "steady"), [(2, False), (1, True), (2, True)])
def test_checkpointing_repeats_the_basis_that_a_pass_had(reentrant, k, steady):
    def loss(x, run):
        layer = PCA(2, k, steady=steady)
        return sum(run(lambda z: layer(z).exp(), turned(x, step / 3)).sum() for step in range(14))

    x = with_spreads(20, [3, 1])
    grad = gradient(lambda x: loss(x, lambda f, z: checkpoint(f, z, use_reentrant=reentrant)), x)
    assert_near(grad, gradient(lambda x: loss(x, lambda f, z: f(z)), x), 1e-12)


@pytest.mark.parametrize("masked", [False, True])
def test_too_few_rows_warn_once(masked):
    layer = Whitening(12, group_size=6)

    def run(n):
        return layer(normal(20, 12), torch.arange(20) < n) if masked else layer(normal(n, 12))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(7)
        assert not caught
        run(6)
        run(5)
    assert len(caught) == 1
    assert "group_size" in str(caught[0].message)


def test_the_global_generator_is_left_alone(make):
    state = torch.get_rng_state()
    trained(make()).eval()(BATCHES[0])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA(4, 5), "n_components must be at most"),
        (lambda: PCA(4, 2, momentum=2), "momentum"),
        (lambda: Whitening(6, group_size=4), "must divide"),
        (lambda: Whitening(6, eps=math.nan), "eps"),
        (lambda: Whitening(6)(normal(9, 6, 4)), "last axis"),
        (lambda: Whitening(6)(normal(1, 6)), "at least 2 rows"),
        (lambda: Whitening(6)(normal(9, 6), torch.ones(9, 1)), "mask has shape"),
        (lambda: Whitening(6)(normal(9, 6), -torch.arange(9)), "additive"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_narrowed_checkpoint_is_assigned_as_float64(make):
    layer, loaded = trained(make()).eval(), make()
    narrowed = {key: value.float() for key, value in layer.state_dict().items()}
    loaded.load_state_dict(narrowed, assign=True)
    assert_near(loaded.eval()(BATCHES[0]), layer(BATCHES[0]), 1e-5)
    layer.load_state_dict({key: value.double() for key, value in narrowed.items()})
    assert_near(loaded.train()(BATCHES[0]), layer.train()(BATCHES[0]), 1e-12)
    assert loaded.num_batches_tracked.dtype == torch.long


def test_eval_follows_a_changed_option():
    x = BATCHES[0]
    white, reduce = Whitening(6, momentum=None), PCA(6, 3, momentum=None)
    for layer in white, reduce:
        layer(x)
        layer.eval()(x)
    white.eps, reduce.whiten = 0.5, True
    assert_near(white(x), zca(x, 0.5), 1e-10)
    assert_near(reduce(x), svd_pca(x, 3)[-1] / torch.tensor(SPREADS[:3]), 1e-10)


def test_export_never_uses_a_map_older_than_the_statistics(make):
    layer, x = make(), BATCHES[0]
    average = AveragedModel(layer).eval()
    average.update_parameters(trained(layer))
    with pytest.raises(RuntimeError, match=r"Call model.eval\(\) just before"):
        torch.export.export(average, (x,)).module()(x)
    assert_near(torch.export.export(average.eval(), (x,)).module()(x), layer.eval()(x), 1e-12)
