"""The layers under torch.compile, with no graph break, and under torch.export."""

import io
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gpupca.nn import PCA, Whitening
from gpupca.nn.functional import pca, svd, whiten
from tests.nn.references import assert_near, gradient, normal, turned, with_spreads

X = with_spreads(20, [5, 3, 2, 1])
MASK = torch.arange(20) % 5 > 0
LAYERS = {
    "pca": lambda: PCA(4, 2, whiten=True, momentum=None),
    "steady pca": lambda: PCA(4, 2),
    "zca": lambda: Whitening(4, group_size=2, affine=True),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function):
    # All of the tracing, without the minutes that compiling C++ takes.
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", LAYERS)
def test_a_compiled_layer_trains_and_evaluates_as_the_plain_one(name):
    layer, plain = LAYERS[name](), LAYERS[name]()
    fast = compiled(layer)
    for seed in range(3):
        x = X + normal(20, 4, seed=seed)
        grad = gradient(lambda x: (fast(x, MASK) + fast(x * x, MASK)).sin().sum(), x)
        expected = gradient(lambda x: (plain(x, MASK) + plain(x * x, MASK)).sin().sum(), x)
        assert_near(grad, expected, 1e-9)
    assert fast((X * torch.nan).requires_grad_(), MASK).isnan().any()
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())
    assert_near(fast.eval()(X), plain.eval()(X), 1e-9)
    for each in (layer, plain):
        each.running_covariance.mul_(4)
    assert_near(fast(X), plain(X), 1e-9)


@pytest.mark.parametrize("checkpoint_inside", [True, False])
def test_compiling_and_checkpointing_together(checkpoint_inside):
    layer, plain = PCA(2, 2), PCA(2, 2)

    def block(x):
        return layer(x).sin()

    if checkpoint_inside:
        run = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    else:
        fast = compiled(block)

        def run(x):
            return checkpoint(fast, x, use_reentrant=False)

    x = with_spreads(20, [3, 1])
    # A checkpoint inside a compiled function allows one pass for each backward, as with BatchNorm.
    for steps in torch.arange(14).split(1 if checkpoint_inside else 14):
        batches = torch.stack([turned(x, step / 3) for step in steps.tolist()])
        grad = gradient(lambda xs: sum(run(x.clone()).sum() for x in xs), batches)
        assert_near(grad, gradient(lambda xs: sum(plain(x).sin().sum() for x in xs), batches), 1e-9)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def test_a_compiled_layer_warns_once_and_takes_any_batch_size():
    fast = compiled(Whitening(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (20, 4, 3):
            assert_near(fast(X[:n]), whiten(X[:n]), 1e-8)
    assert sum("group_size" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("x", [X, normal(4, 9)])
def test_the_functions_compile(x):
    def loss(x):
        return pca(x, 2).scores.sin().sum() + whiten(x).sin().sum()

    assert_near(gradient(compiled(loss), x), gradient(loss, x), 1e-8)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("strict", [True, False])
def test_eval_exports_as_plain_arithmetic(name, strict):
    layer, file = LAYERS[name](), io.BytesIO()
    layer(X)
    rows = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(layer.eval(), (X.float(),), dynamic_shapes=rows, strict=strict)
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    assert "linalg" not in targets
    assert "gpupca" not in targets
    torch.export.save(program, file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(X[:7].float()), layer(X[:7].float()))


def test_all_compile_without_gradients_and_mark_what_a_cuda_graph_cannot_hold():
    layers, targets = [make() for make in LAYERS.values()], []

    def step(x):
        return pca(x, 2), whiten(x), svd(x, 2), [layer(x, MASK) for layer in layers]

    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compile(step, fullgraph=True, backend=backend)(X)
    ours = [target for target in targets if str(target).startswith("gpupca")]
    assert ours
    assert all(torch.Tag.cudagraph_unsafe in target.tags for target in ours)
    assert not {torch.linalg.eigh, torch.linalg.svd} & set(targets)


def test_several_fits_compile_with_dynamic_shapes():
    def loss(x):
        rows = model(x)
        return sum((pca(y, 2).scores + svd(y, 2).U).sin().sum() for y in (x, rows))

    model = torch.nn.Sequential(PCA(4, 3), PCA(3, 2))
    fast = torch.compile(loss, fullgraph=True, dynamic=True, backend="eager")
    assert_near(gradient(fast, X), gradient(loss, X), 1e-9)
