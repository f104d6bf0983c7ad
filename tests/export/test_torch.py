import numpy as np
import pytest

from gpupca import PCA, export
from tests.export.models import (
    SIZE,
    WIDTH,
    assert_near,
    every_option,
    expected_rows,
    expected_scores,
    fitted,
    rows,
    unnormalised,
)

torch = pytest.importorskip("torch")


@every_option
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_the_layer_computes_the_scores(options, dtype, tolerance):
    X = rows(dtype)
    layer = export.to_torch(fitted(options, X))
    assert type(layer[0] if options["normalize"] else layer) is torch.nn.Linear
    assert_near(layer(torch.from_numpy(X)).detach(), expected_scores(options, X), tolerance)


@unnormalised
def test_encoder_and_decoder_make_a_bottleneck(options):
    X = rows()
    model = fitted(options, torch.from_numpy(X))
    encoder, decoder = export.to_torch(model), export.to_torch(model, inverse=True)
    assert (decoder.in_features, decoder.out_features) == (SIZE, WIDTH)
    assert_near(decoder(encoder(torch.from_numpy(X))).detach(), expected_rows(options, X))


def test_normalised_scores_have_no_decoder():
    with pytest.raises(ValueError, match="normalize=True"):
        export.to_torch(PCA(2, normalize=True).fit(rows()), inverse=True)


@pytest.mark.parametrize("normalize", [False, True])
def test_training_moves_the_layer_and_not_the_model(normalize):
    X = torch.from_numpy(rows(np.float64))
    with torch.inference_mode():
        model = PCA(SIZE, normalize=normalize).fit(X)
        layer = export.to_torch(model)
    before = model.transform(X)
    optimiser, losses = torch.optim.SGD(layer.parameters(), lr=1e-3), []
    for _ in range(3):
        optimiser.zero_grad()
        losses.append((layer(X) - 1).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[2] < losses[1] < losses[0]
    assert torch.equal(model.transform(X), before)


def test_the_random_state_is_left_alone():
    model, state = PCA(2, normalize=True).fit(rows()), torch.get_rng_state()
    export.to_torch(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_zero_row_stays_zero_with_a_finite_gradient(dtype):
    layer = export.to_torch(PCA(2, center=False, normalize=True).fit(rows())).to(dtype)
    zero = torch.zeros(1, WIDTH, dtype=dtype, requires_grad=True)
    layer(zero).sum().backward()
    assert not layer(zero).any()
    assert zero.grad.isfinite().all()


def test_tiny_scores_are_normalised():
    options = {"whiten": False, "standardize": False, "normalize": True, "center": True}
    X = rows() * np.float32(1e-25)
    layer = export.to_torch(fitted(options, X))
    assert_near(layer(torch.from_numpy(X)).detach(), expected_scores(options, X))


def test_a_rescaled_export_of_long_integers_keeps_its_direction():
    """Float64 rounds off part of this mean, and the bias that holds it must be rescaled too."""
    X = (rows(np.float64) * 1e8).astype(np.int64) + 2**55
    scores = export.to_torch(fitted({"normalize": True}, X))(torch.from_numpy(X).double())
    options = {"center": True, "standardize": False, "whiten": False, "normalize": True}
    assert_near(scores.detach(), expected_scores(options, X - 2**55))
