"""The whitening step of a GPU, which reads nothing back. The CPU is made to take the same route."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from gpupca.nn import Whitening, layers
from gpupca.nn.zca import should_iterate
from tests.nn.references import assert_near, gradient, normal, with_dead_features, with_spreads, zca

pytestmark = pytest.mark.filterwarnings("ignore:.*group_size")

X = with_spreads(40, [5, 3, 2, 1, 0.5, 0.2])
MASK = torch.arange(40) % 4


@pytest.fixture(autouse=True)
def _iterate_on_the_cpu_too(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cpu":
        monkeypatch.setattr(layers, "should_iterate", lambda device, size, eps: eps > 0)


class Operations(TorchDispatchMode):
    """Lists every operation, also inside gpupca's operators, which `meta` would otherwise skip."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = set(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "gpupca":
            with self:
                return operation._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        self.names.add(operation.overloadpacket.__name__)
        result = operation(*args, **kwargs or {})
        self.devices |= {t.device.type for t in tree_leaves((args, result)) if torch.is_tensor(t)}
        return result


def step_on_meta(layer, masked=False):
    x = torch.empty(4096, layer.num_features, device="meta", requires_grad=True)
    mask = torch.empty(4096, device="meta") if masked else None
    with Operations() as operations:
        layer(x, mask).sum().backward()
    return operations


@pytest.mark.parametrize(
    ("options", "masked"),
    [({}, False), ({"group_size": 64, "momentum": None, "affine": True}, True)],
)
def test_a_step_reads_nothing_back_and_sends_nothing(options, masked):
    operations = step_on_meta(Whitening(512, device="meta", **options), masked)
    assert operations.devices == {"meta"}
    # These two factorisations leave their status on the device, which `eigh` and the rest read.
    factorisations = {name for name in operations.names if "linalg" in name and "norm" not in name}
    assert factorisations == {"linalg_cholesky_ex", "linalg_solve_triangular"}


def test_the_same_trial_catches_the_read_of_a_step_without_eps():
    with pytest.raises(RuntimeError, match="meta tensor"):
        step_on_meta(Whitening(8, eps=0, device="meta"))


@pytest.mark.parametrize(
    ("capability", "capturing", "size", "expected"),
    [
        ((9, 0), False, 1024, True),
        ((9, 0), False, 2048, False),
        ((8, 9), False, 128, True),
        ((8, 9), False, 512, False),
        ((8, 9), True, 2048, True),
    ],
)
def test_eigh_is_kept_where_it_is_cheaper(capability, capturing, size, expected, monkeypatch):
    card = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    assert should_iterate(torch.device("cuda"), size, 1e-5) is expected
    assert not should_iterate(torch.device("cpu"), size, 1e-5)


def by_svd(x, eps, grad):
    """The whitened rows and their gradient, from an SVD of the rows, which squares nothing."""
    (n, p), x, grad = x.shape, x.numpy(), grad.numpy()
    left, singular, right = np.linalg.svd(x - x.mean(0))
    rows = np.zeros((n, p))
    np.fill_diagonal(rows, singular)
    roots = np.sqrt(np.square(rows).sum(0) / (n - 1) + eps)
    grad = left.T @ (grad - grad.mean(0)) @ right.T
    inner = -(rows.T @ grad) / (np.outer(roots, roots) * np.add.outer(roots, roots))
    parts = rows / roots, grad / roots + rows @ (inner + inner.T) / (n - 1)
    return [torch.from_numpy(left @ part @ right) for part in parts]


def with_large_features(n, scale):
    x = with_dead_features(n, 24)
    x[:, -3:] *= scale
    return x


# Rounding the covariance costs 1e-16 of its condition number, on this route as with `eigh`.
CASES = {
    "plain": (X, 1e-12),
    "tied": (with_spreads(40, [2, 2, 2, 1, 1]), 1e-12),
    "one feature": (normal(40, 1), 1e-12),
    "condition 1e6": (with_spreads(99, np.geomspace(10, 1e-2, 24)), 1e-9),
    "condition 1e11": (with_spreads(99, np.geomspace(1e3, 1e-3, 24)), 1e-5),
    "rank 4": (normal(99, 4) @ normal(4, 24, seed=1), 1e-8),
    "few rows": (normal(8, 24), 1e-10),
    "few large rows": (normal(8, 24) * 1e5, 1e-5),
    "dead features": (with_large_features(99, 1), 1e-10),
    "dead features beside 1e6": (with_large_features(99, 1e6), 1e-5),
    "few rows, dead features beside 1e5": (with_large_features(8, 1e5), 1e-7),
    "tiny": (X * 1e-150, 1e-12),
    "huge": (X * 1e90, 1e-12),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_at_any_conditioning(device, case):
    x, tolerance = CASES[case]
    grad, rows = normal(*x.shape, seed=7), x.to(device, copy=True).requires_grad_()
    output = Whitening(x.shape[1], device=device)(rows)
    output.backward(grad.to(device))
    for found, expected in zip((output, rows.grad), by_svd(x, 1e-5, grad), strict=True):
        assert_near(found.cpu(), expected, tolerance)


@pytest.mark.parametrize("order", [[5, 4, 3, 2, 1, 0], [3, 0, 5, 1, 4, 2]])
def test_features_of_different_scales_lose_no_digits(device, order):
    x = normal(99, 6) * torch.logspace(4, -2, 6)  # The reference needs the largest first.
    output = Whitening(6, device=device)(x[:, order].to(device))
    assert_near(output.cpu(), by_svd(x, 1e-5, x)[0][:, order], 1e-13)


def test_many_copied_features_are_whitened(device):
    x = 300 * normal(600, 256).repeat(1, 2)
    assert_near(Whitening(512, device=device)(x.to(device)).cpu(), by_svd(x, 1e-5, x)[0], 1e-5)


def test_constant_rows_whiten_to_zero(device):
    assert not Whitening(6, device=device)(torch.ones(9, 6, device=device)).any()


def test_groups_and_a_mask_that_counts_repeats(device):
    layer, mask = Whitening(6, group_size=3, momentum=None, device=device), MASK.to(device)
    x = X.to(device).masked_fill(mask[:, None] == 0, torch.nan)
    repeated = X.repeat_interleave(MASK, 0)
    expected = torch.cat([zca(group) for group in repeated.split(3, 1)], 1)
    assert_near(layer(x, mask).cpu().repeat_interleave(MASK, 0), expected, 1e-10)
    assert_near(layer.eval()(repeated.to(device)).cpu(), expected, 1e-10)
    layer.train()
    assert gradcheck(
        lambda x: layer(x, mask), X.to(device, copy=True).requires_grad_(), fast_mode=True
    )


def assert_skipped(layer, x, mask=None):
    before, x = copy.deepcopy(layer.state_dict()), x.clone().requires_grad_()
    output = layer(x, mask)
    output.sin().sum().backward()
    assert output.isnan().any()
    assert x.grad.isnan().any()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_batch_that_is_not_finite_is_skipped_and_is_no_error(device, momentum, bad):
    layer, x = Whitening(6, group_size=3, momentum=momentum, device=device), X.to(device, copy=True)
    layer(x)
    x[3, 1] = bad
    assert_skipped(layer, x)
    assert layer.eval()(X.to(device)).isfinite().all()


@pytest.mark.parametrize(
    ("x", "mask", "remedy"),
    [
        (X, -MASK, "additive attention mask"),
        (normal(99, 6) * torch.tensor([1, 1e9, 1, 1, 1, 1]), None, "Standardise"),
        (normal(4, 6) * torch.tensor([1, 1e13, 1, 1, 1, 1]), None, "Standardise"),
    ],
)
def test_a_refused_batch_is_skipped_and_the_next_eval_says_why(device, x, mask, remedy):
    layer = Whitening(6, device=device)
    assert_skipped(layer, x.to(device), None if mask is None else mask.to(device))
    assert_near(layer(X.to(device)).cpu(), zca(X), 1e-10)
    with pytest.raises(ValueError, match=remedy):
        layer.eval()
    assert layer.eval()(X.to(device)).isfinite().all()


def test_a_batch_of_only_padding_changes_nothing(device):
    layer, mask = Whitening(6, device=device), torch.zeros(40, device=device)
    assert not gradient(lambda x: layer(x, mask).sum(), X.to(device)).any()
    assert layer.eval().num_batches_tracked == 0


def test_a_mask_that_leaves_too_few_rows_warns_at_eval(device):
    layer = Whitening(6, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer(X.to(device), torch.arange(40, device=device) < 6)
        with pytest.raises(UserWarning, match="group_size"):
            layer.eval()


def test_a_checkpoint_tracks_a_batch_once(device):
    layer, x = Whitening(6, device=device), X.to(device)
    grad = gradient(lambda x: checkpoint(layer, x, use_reentrant=False).sin().sum(), x)
    assert layer.num_batches_tracked == 1
    assert_near(grad.cpu(), by_svd(X, 1e-5, zca(X).cos())[1], 1e-10)


def test_the_step_compiles_without_a_break(device):
    torch.compiler.reset()
    layer = Whitening(6, device=device)
    fast = torch.compile(layer, fullgraph=True, backend="eager")
    grad = gradient(lambda x: fast(x).sin().sum(), X.to(device))
    assert layer.num_batches_tracked == 1
    assert_near(grad.cpu(), by_svd(X, 1e-5, zca(X).cos())[1], 1e-10)


@pytest.mark.parametrize("device", ["gpu-cuda"], indirect=True)
@pytest.mark.parametrize(("width", "group_size"), [(128, None), (128, 8), (1536, None)])
def test_a_cuda_graph_replays_a_training_step(device, width, group_size):
    on_cpu = Whitening(width, group_size=group_size, affine=True, dtype=torch.float64)
    layer, n = copy.deepcopy(on_cpu).to(device), 3 * width
    x = normal(n, width).to(device).requires_grad_()
    mask = torch.arange(n, device=device) % 4

    def step(layer, x, mask):
        output = layer(x, mask)
        return output.detach(), *torch.autograd.grad(output.sin().sum(), (x, layer.weight))

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # The libraries must set themselves up before a capture.
        step(copy.deepcopy(layer), x, mask)
    with torch.cuda.graph(graph, stream=side):
        results = step(layer, x, mask)
    for batch in (normal(n, width, seed=1), normal(n, width) * torch.nan, normal(n, width, seed=2)):
        x.detach().copy_(batch)
        graph.replay()
        expected = step(on_cpu, batch.requires_grad_(), mask.cpu())
        torch.testing.assert_close(results, expected, check_device=False, equal_nan=True)
    assert layer.num_batches_tracked == 2
    torch.testing.assert_close(layer.state_dict(), on_cpu.state_dict(), check_device=False)


@pytest.mark.parametrize("device", ["gpu-cuda"], indirect=True)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_itself_sees_no_wait(device):
    layer, x = Whitening(6, affine=True, device=device), X.to(device).requires_grad_()
    mask = MASK.to(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, mask).sin().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
