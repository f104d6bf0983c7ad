"""`collect` on many layers: shared summaries, runs within `max_bytes`, and the progress bar."""

import tracemalloc
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from tqdm import tqdm

from gpupca.backends import pytorch
from gpupca.nn import collect
from gpupca.passes import stream
from tests.nn.references import assert_near, normal, svd_pca
from tests.support import simulated_card
from tests.support.tally import Tally

BATCHES = [normal(1100, 16, seed=seed).float() for seed in range(3)]


def assert_fits(fit, batches):
    rows = torch.cat(batches).cpu()
    assert fit.n_samples_seen_ == len(rows)
    assert_near(fit.explained_variance_.cpu(), svd_pca(rows, rows.shape[1])[2], 1e-6)


class Readers(nn.Module):
    """Three layers that read one tensor, unless `between` changes it."""

    def __init__(self, between=lambda x, batch: x):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 4) for _ in range(3))
        self.between, self.batches = between, 0

    def forward(self, x):
        x = x.clone()
        self.q(x), self.k(x)
        if (x := self.between(x, self.batches)) is not None:
            self.v(x)
        self.batches += 1


def test_layers_that_get_one_tensor_share_a_summary_but_not_an_estimator(monkeypatch):
    monkeypatch.setattr(stream, "exact_moments", summarise := Mock(wraps=stream.exact_moments))
    fits = collect(Readers(), nn.Linear, BATCHES, inputs=True)
    assert summarise.call_count == len(BATCHES)
    assert_fits(fits["q"].partial_fit(3 * BATCHES[0]), [*BATCHES, 3 * BATCHES[0]])
    assert_fits(fits["v"], BATCHES)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("between", "factors"),
    [
        (lambda x, batch: x.mul_(2), [2, 2, 2]),
        (lambda x, batch: (x[:].mul_(2), x)[1], [2, 2, 2]),
        (lambda x, batch: 2 * x if batch == 1 else x, [1, 2, 1]),
        (lambda x, batch: None if batch == 1 else x, [1, 0, 1]),
    ],
)
def test_a_layer_that_gets_other_values_has_its_own_summary(device, between, factors, mode):
    with mode():
        fits = collect(Readers(between).to(device), nn.Linear, BATCHES, inputs=True)
    assert_fits(fits["k"], BATCHES)
    assert_fits(fits["v"], [by * x for by, x in zip(factors, BATCHES, strict=True) if by])


def test_layers_with_other_heads_share_nothing():
    fits = collect(Readers(), nn.Linear, BATCHES, inputs=True, heads={"k": 2})
    assert_fits(fits["k"][1], [x[:, 8:] for x in BATCHES])
    assert_fits(fits["v"], BATCHES)


def tanhs(depth):
    return nn.Sequential(*(nn.Tanh() for _ in range(depth)))


class Counted(list):
    runs = 0

    def __iter__(self):
        self.runs += 1
        return super().__iter__()


def least_bytes(batches):
    with pytest.raises(ValueError, match="alone takes") as refusal:
        collect(tanhs(1), "*", batches, max_bytes=1)
    return int(str(refusal.value).split("takes ")[1].split()[0].replace(",", ""))


@pytest.mark.parametrize(("factor", "runs"), [(1, 4), (10, 1)])
def test_several_runs_give_the_same_fits_on_the_cpu(device, factor, runs):
    batches = Counted(x.to(device) for x in BATCHES)
    max_bytes, batches.runs = factor * least_bytes(batches), 0
    fits = collect(tanhs(4), "*", batches, max_bytes=max_bytes)
    assert (batches.runs, list(fits)) == (runs, list("0123"))
    for depth, fit in enumerate(fits.values(), 1):
        assert fit.components_.device.type == ("cpu" if runs > 1 else device)
        assert_fits(fit, [tanhs(depth)(x) for x in BATCHES])


def test_batches_that_cannot_be_read_again_are_refused():
    class Wrapped:
        def __iter__(self):
            return batches

    max_bytes, batches = least_bytes(BATCHES), iter(BATCHES)
    with pytest.raises(ValueError, match=r"batch 0: .* list or a DataLoader"):
        collect(tanhs(2), "*", batches, max_bytes=max_bytes)
    with pytest.raises(ValueError, match="2 batches when first read, and 0"):
        collect(tanhs(2), "*", Wrapped(), max_bytes=max_bytes)


@pytest.mark.parametrize(("rows", "count", "depth"), [(300, 9, 20), (5000, 1, 4)])
def test_a_gpu_holds_no_more_than_a_third_of_its_free_memory(rows, count, depth, monkeypatch):
    card = simulated_card.Card(simulated_card.GEFORCE)
    monkeypatch.setattr(pytorch, "on_device", lambda _: card)
    monkeypatch.setattr(card, "free_memory", lambda: 6e7)
    monkeypatch.setattr(card, "to_host", lambda tensor: tensor.numpy().copy())
    batches = Counted([normal(rows, 128).float()] * count)
    with Tally(card, monkeypatch) as tally:
        collect(tanhs(depth), "*", batches)
    assert batches.runs > 1
    assert tally.peak < 2e7 + 2 * batches[0].nbytes  # The model holds two activations.


def test_a_cpu_holds_no_more_than_max_bytes_beside_the_finished_fits():
    batches = [normal(300, 128).float()] * 8
    collect(tanhs(1), "*", batches)
    tracemalloc.start()
    collect(tanhs(40), "*", batches, max_bytes=1e7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7 + 40 * 8 * 128**2


@pytest.mark.parametrize("progress", [None, False, True])
def test_a_progress_bar_shows_on_request_outside_a_terminal(progress, capsys):
    collect(tanhs(2), "*", BATCHES, progress=progress)
    assert ("0/3" in capsys.readouterr().err) == bool(progress)


def test_a_model_that_was_compiled_and_run_gives_every_batch():
    model = nn.Sequential(nn.Linear(16, 4), nn.Tanh()).eval()
    compiled, batches = torch.compile(model, backend="eager"), [*BATCHES, BATCHES[0][:5]]
    with torch.no_grad():
        compiled(batches[0])
    (fit,) = collect(compiled, nn.Linear, batches, inputs=True).values()
    assert_fits(fit, batches)


def test_a_generator_in_a_progress_bar_is_refused_in_its_first_batch():
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40))), iter(BATCHES)
    with pytest.raises(ValueError, match="must be read again"):
        collect(model, "*", tqdm(batches, disable=True), max_bytes=2e6)
    assert len(list(batches)) == len(BATCHES) - 1
