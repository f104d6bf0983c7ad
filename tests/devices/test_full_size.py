"""Operations, host syncs and memory of the GPU path at full size, on torch's `meta` device."""

import weakref

import numpy as np
import pytest

from gpupca.backends import Products
from gpupca.core.columns import Columns
from gpupca.core.inputs import as_matrix
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.choose import choose
from gpupca.solvers.gram import ColumnBlocks
from gpupca.solvers.krylov import Scatter

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from gpupca.backends import pytorch  # noqa: E402
from tests.support.simulated_card import Card  # noqa: E402

H100, GEFORCE = (9, 0), (8, 9)


class Tally(TorchDispatchMode):
    """Any read of a value raises on this device, so all syncs pass through `to_host`."""

    def __init__(self):
        super().__init__()
        self.launches = self.flops = self.live = self.peak = self.syncs = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.is_view or not isinstance(result, torch.Tensor):
            return result
        self.launches += 1
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.flops += 2 * result.numel() * args[0].shape[-1]
        if not function._schema.is_mutable:
            self.live += result.nbytes
            self.peak = max(self.peak, self.live)
            weakref.finalize(result.untyped_storage(), self.free, result.nbytes)
        return result

    def free(self, size):
        self.live -= size


class MetaCard(Card):
    def __init__(self, capability):
        super().__init__(capability, "meta")
        self.tally = Tally()

    def multiplies_well(self, dtype):
        return True

    def to_host(self, array):
        self.tally.syncs += 1
        return np.ones(array.shape)


def matrix_on(capability, shape, dtype, monkeypatch):
    card = MetaCard(capability)
    monkeypatch.setattr(pytorch, "on_device", lambda device: card)
    return as_matrix(torch.empty(shape, dtype=dtype, device="meta"))


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "products"),
    [
        (H100, (1_000_000, 768), torch.float32, Products.DOUBLE),
        (H100, (10_000_000, 1024), torch.bfloat16, Products.HALF),
        (GEFORCE, (1_000_000, 768), torch.float32, Products.SINGLE),
    ],
)
def test_a_tall_pass(monkeypatch, capability, shape, dtype, products):
    matrix = matrix_on(capability, shape, dtype, monkeypatch)
    plan, tally = choose(matrix, Options(128)), matrix.backend.tally
    assert (plan.routes[0], plan.tiers[0]) == ("covariance", products)
    with tally, matrix.scope():
        Moments.of(matrix, products)
    rows, width = shape
    assert tally.syncs <= 1
    assert tally.flops < 0.65 * 2 * rows * width**2
    assert tally.peak < rows * width * dtype.itemsize / 10
    assert tally.flops / tally.launches > 2e8  # several microseconds of work for each launch


@pytest.mark.parametrize(
    ("shape", "k", "route"), [((100_000, 8192), 64, "krylov"), ((2000, 200_000), 50, "gram")]
)
def test_large_widths_form_no_covariance(monkeypatch, shape, k, route):
    assert choose(matrix_on(H100, shape, torch.float32, monkeypatch), Options(k)).routes[0] == route


def unit_columns_of(matrix):
    ones = np.ones(matrix.width)
    return Columns.of(ones, ones, matrix.weight, matrix.count, matrix.precision, Options())


@pytest.mark.parametrize(
    ("capability", "products"), [(H100, Products.DOUBLE), (GEFORCE, Products.SINGLE)]
)
def test_a_krylov_pass(monkeypatch, capability, products):
    matrix = matrix_on(capability, (100_000, 8192), torch.float32, monkeypatch)
    card, moments = matrix.backend, Moments.of(matrix, products, diagonal=True)
    monkeypatch.setattr(Moments, "on_host", lambda _: np.ones((3, 8192)))
    scatter = Scatter(matrix, moments, unit_columns_of(matrix), products)
    card.tally = tally = Tally()
    with tally:
        assert scatter(card.zeros((8192, 80))).shape == (8192, 80)
    assert tally.syncs == 0
    assert tally.flops == (4 * 100_000 + 2) * 8192 * 80  # two products a row, and one for the mean
    assert tally.peak < 100_000 * 8192 * 4 / 10
    assert tally.flops / tally.launches > 2e8


def test_a_gram_pass(monkeypatch):
    matrix = matrix_on(H100, (2000, 200_000), torch.float32, monkeypatch)
    card, blocks = matrix.backend, ColumnBlocks(matrix, unit_columns_of(matrix), Products.DOUBLE)
    with card.tally as tally:
        matrix.total(
            lambda span: [card.symmetric_product(blocks(span).T)], Products.DOUBLE, 2000, True
        )
    assert tally.syncs == 0
    assert tally.flops < 0.65 * 2 * 200_000 * 2000**2
    assert tally.peak < 2000 * 200_000 * 4 / 4
