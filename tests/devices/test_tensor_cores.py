"""The 16-bit path's arithmetic under simulated truncation, and its check of itself."""

import ml_dtypes
import numpy as np
import pytest

from gpupca import PCA
from gpupca.backends import Products, cuda
from gpupca.core.moments import Moments
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402
from tests.support.libraries import pytorch  # noqa: E402

DTYPES = [np.float16, ml_dtypes.bfloat16]


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(simulated_card.Card, "cut_products", True)
    return simulated_card.install((9, 0), monkeypatch, fresh=True)


@pytest.fixture
def passes(monkeypatch):
    """The arithmetic of each pass that a fit makes."""
    seen, original = [], Moments.of
    monkeypatch.setattr(Moments, "of", lambda m, p, **k: seen.append(p) or original(m, p, **k))
    return seen


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_contract_holds_whether_16_bit_products_suffice_or_not(card, passes, dtype):
    base, convert = with_deviations(8192, np.arange(1, 25) ** -0.5), pytorch("", "cpu").array
    outcomes = []
    for values in [base, np.sign(base) * 0.37, np.abs(base), *(base + m for m in (0.3, 1, 2, 30))]:
        X = values.astype(dtype)
        assert_contract(PCA(8).fit(convert(X)), X)
        outcomes.append(tuple(passes))
        passes.clear()
    assert outcomes[0] == outcomes[1] == (Products.HALF,)
    assert outcomes[-1] == (Products.HALF, Products.DOUBLE)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_card_that_errs_more_than_assumed_takes_the_plain_path(card, monkeypatch, dtype):
    monkeypatch.setitem(cuda.SLICE_ROWS, dtype, 1024)
    exact = simulated_card.truncating_bmm

    def biased(left, right, cut_products):
        return exact(left, right) * (1 - 2e-5)

    monkeypatch.setattr(simulated_card, "truncating_bmm", biased)
    assert card.tiers(dtype) == [Products.DOUBLE]
    monkeypatch.setattr(simulated_card, "truncating_bmm", None)
    assert card.tiers(dtype) == [Products.DOUBLE]  # decided once


@pytest.mark.parametrize(
    ("capability", "dtype", "tiers"),
    [
        ((9, 0), "float32", ["DOUBLE"]),
        ((9, 0), "bfloat16", ["HALF", "DOUBLE"]),
        ((8, 9), "float32", ["SINGLE", "DOUBLE"]),
        ((8, 9), "float16", ["HALF", "SINGLE", "DOUBLE"]),
        ((7, 5), "bfloat16", ["SINGLE", "DOUBLE"]),
        ((8, 9), "float64", ["DOUBLE"]),
    ],
)
def test_products_suit_the_card(monkeypatch, capability, dtype, tiers):
    card = simulated_card.install(capability, monkeypatch)
    assert [tier.name for tier in card.tiers(dtype)] == tiers
