"""`collect` on a card, where it reads nothing back between the first batch and the last."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from gpupca.backends import pytorch
from gpupca.backends.costs import Costs
from gpupca.nn import collect
from gpupca.passes import stream
from tests.support import simulated_card
from tests.support.hard_inputs import HARD_INPUTS
from tests.support.reference import assert_contract, with_deviations
from tests.support.tally import Tally

OVERHEAD = Costs.overhead
X = with_deviations(9000, np.geomspace(3, 0.01, 12)) + 200
# Some batches are summarised at once, and others are gathered. The long ones hold only padding.
CUTS = [1100, 1110, 1110, 2300, 3500, 3800, 4200, 4700, 5900, 8900]
WEIGHTS = np.random.default_rng(0).integers(0, 3, len(X))
WEIGHTS[:1100] = WEIGHTS[2300:3500] = WEIGHTS[4700:5900] = 0


@pytest.fixture(params=["simulated", "gpu-cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr(stream, "MOST_GATHERED_ROWS", 1024)
    if request.param == "simulated":
        simulated_card.install(simulated_card.H100, monkeypatch)
        monkeypatch.setattr(Costs, "overhead", OVERHEAD)
    elif not torch.cuda.is_available():
        pytest.skip("torch has no cuda device")
    return "cpu" if request.param == "simulated" else "cuda"


def host(tensor):
    return tensor.numpy(force=True)


def fitted(rows, weights, device, cuts=CUTS, **options):
    convert = pytorch.Torch(torch.device(device)).from_host
    parts = (convert(each).tensor_split(cuts) for each in (rows, weights))
    return collect(nn.Identity(), "", zip(*parts, strict=True), mask=lambda b: b[1], **options)[""]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("joined", [4, 8, 12])
def test_heads_with_padding_that_holds_nan(device, dtype, joined, monkeypatch):
    monkeypatch.setattr("gpupca.nn.recording.worth_joining", lambda _: joined)
    rows = X.astype(dtype)
    fits = fitted(np.where(WEIGHTS[:, None] > 0, rows, np.nan), WEIGHTS, device, heads=3)
    for fit, head in zip(fits, np.split(rows, 3, axis=1), strict=True):
        assert fit.components_.device.type == device
        assert fit.n_samples_seen_ == WEIGHTS.sum()
        assert_contract(fit, head, WEIGHTS, host)


@pytest.mark.parametrize("case", [c for c in HARD_INPUTS if not c.__name__.startswith("wide")])
def test_hard_inputs_after_a_batch_of_padding(device, case):
    rows, k = case()
    given, weights = np.concatenate([rows[:1100], rows]), np.ones(len(rows[:1100]) + len(rows))
    weights[: -len(rows)] = 0
    assert_contract(fitted(given, weights, device, n_components=k), rows, None, host)


def test_a_fit_goes_on_as_any_other(device):
    fit = pickle.loads(pickle.dumps(fitted(X[:8000], WEIGHTS[:8000], device)))
    fit.partial_fit(torch.from_numpy(X[8000:]).to(device), sample_weight=WEIGHTS[8000:])
    assert_contract(fit, X, WEIGHTS, host)


def test_few_wide_rows_are_never_summarised(device):
    rows = np.random.default_rng(0).standard_normal((40, 3000)).astype(np.float32)
    fit = fitted(rows, np.ones(40), device, cuts=[20], n_components=3)
    assert fit.solver_ == "gram"
    assert_contract(fit, rows, None, host)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("row", "batch"), [(1105, 1), (6000, 9), (8999, 10)])
@pytest.mark.parametrize(
    ("value", "weight", "message"),
    [
        (np.nan, 1, "batch {}: .*NaN or infinity"),
        (-np.inf, 1, "batch {}: .*NaN or infinity"),
        (0, -1, "Batch {}: .*at least 0"),
        (0, np.nan, "Batch {}: .*finite"),
        (None, 1, "Layer '': The variances overflow"),
    ],
)
def test_a_bad_batch_ends_in_an_error(device, dtype, row, batch, value, weight, message):
    rows, weights = X.astype(dtype), WEIGHTS.astype(float)
    rows[row, 7], weights[row] = np.finfo(dtype).max / 2 if value is None else value, weight
    with pytest.raises(ValueError, match=message.format(batch)):
        fitted(rows, weights, device, heads=2)


def test_padding_alone_is_refused(device):
    with pytest.raises(ValueError, match="gave no rows"):
        fitted(X, 0 * WEIGHTS, device)


class Interrupted(Exception):
    pass


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": False},
        {"heads": 4, "skip": 1, "inputs": True},
        {"pool": "last"},
        {"pool": "mean"},
    ],
)
def test_no_batch_waits_for_the_card(place, dtype, options, monkeypatch):
    """The `meta` device has no values, so there any read raises, whether it is counted or not."""
    card = simulated_card.Card(simulated_card.H100, device=place)
    monkeypatch.setattr(pytorch, "on_device", lambda _: card)
    monkeypatch.setattr(stream, "MOST_GATHERED_ROWS", 1024)
    monkeypatch.setattr(stream, "merge", merge := Mock(wraps=stream.merge))
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(place, dtype)

    def batches():
        for size in (3, 1100, 40, 1100, 1100):  # The length is 40 too.
            x = torch.randn(size, 40, 8, device=place, dtype=dtype)
            yield x, {"attention_mask": (x[..., 0] > 0).long()}
        raise Interrupted

    with Tally(card, monkeypatch) as tally, pytest.raises(Interrupted):
        collect(model, "*", batches(), **options)
    assert merge.call_count >= 6  # Each layer made several summaries, and merged them.
    assert tally.reads == 0
