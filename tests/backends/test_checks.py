"""A product that errs, or does not compile, is found before it is used, and the model says so."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA
from gpupca.backends.checks import SELF_TESTS
from tests.support import tensor_cores
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402
from tests.support.libraries import pytorch  # noqa: E402
from tests.support.simulated_card import H100  # noqa: E402

X = (with_deviations(3000, np.arange(1, 49) ** -0.5) + 0.1).astype(np.float32)
SIGNS = (np.sign(with_deviations(40_000, np.geomspace(1, 0.2, 32))) * 0.177).astype(np.float32)


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(SELF_TESTS, "_verdicts", {})


@pytest.fixture
def card(monkeypatch):
    return simulated_card.install(H100, monkeypatch, has_triton=True, fresh=True)


def fitted(values, k=3):
    pca = PCA(k, svd_solver="covariance").fit(pytorch("", "cpu").array(values))
    assert_contract(pca, values)
    return pca


class Biased(tensor_cores.TensorCore):
    def multiply(self, *operands):
        return super().multiply(*operands) * np.float32(1 - 2e-5)


@pytest.mark.parametrize("has_triton", [False, True])
def test_tensor_cores_that_err_more_than_stated_are_not_used(monkeypatch, has_triton):
    simulated_card.install(H100, monkeypatch, has_triton, core=Biased(), fresh=True)
    pca = fitted(X.astype(np.float16))
    assert (pca.arithmetic_, pca.n_passes_) == ("float64", 1)
    assert "cuBLAS's float16 product is not used on cpu: its error" in pca.explain()
    assert ("The moments kernel (16-bit as stored)" in pca.explain()) == has_triton
    monkeypatch.setattr(Biased, "multiply", None)
    assert fitted(X.astype(np.float16)).explain() == pca.explain()  # it is decided once


def test_a_sum_that_stays_in_the_tensor_cores_is_found(monkeypatch):
    simulated_card.install(H100, monkeypatch, True, core=tensor_cores.HOPPER, fresh=True)
    from gpupca.passes.kernels import operand, passes

    monkeypatch.setattr(passes, "shapes_for", lambda _: operand.Shapes(read_rows=512, depth=4096))
    assert "times what it states" in fitted(X).attempts_[0].failure


def test_rounding_to_nearest_is_found(card, monkeypatch):
    from gpupca.passes.kernels import reading

    pack = reading.pack

    def to_nearest(operand, first_row, is_split, shapes):
        planes, statistics = pack(operand, first_row, True, shapes)
        return planes if is_split else planes[:1], statistics

    monkeypatch.setattr(reading, "pack", to_nearest)
    refused, used = fitted(SIGNS).attempts_
    assert (refused.arithmetic, refused.passes) == ("rounded float16", 0)
    assert "times what it states" in refused.failure
    assert used.arithmetic == "split float16"


def test_a_kernel_that_drops_a_ragged_edge_is_found(card, monkeypatch):
    from gpupca.passes.kernels.symmetric import SymmetricSum

    add = SymmetricSum.add
    monkeypatch.setattr(SymmetricSum, "add", lambda s, p: add(s, p[:, : p.shape[1] // 16 * 16]))
    assert fitted(X).arithmetic_ == "float64"


@pytest.mark.parametrize("after_its_trial", [False, True])
def test_kernels_that_do_not_compile_are_not_used(card, monkeypatch, after_its_trial):
    from triton.runtime.errors import OutOfResources
    from triton.runtime.interpreter import InterpretedFunction

    def fail(*_, **__):
        raise OutOfResources(2**18, 2**16, "shared memory")

    data = torch.from_numpy(X)
    if after_its_trial:
        fitted(X).transform(data)
    monkeypatch.setattr(InterpretedFunction, "run", fail)
    pca = fitted(X)
    assert pca.arithmetic_ == "float64"
    assert "OutOfResources" in pca.attempts_[0].failure
    exact = (X - pca.mean_.double().numpy()) @ pca.components_.numpy().T
    assert_allclose(pca.transform(data), exact, atol=1e-5)
    assert "The project kernel" in pca.explain()


def test_a_lack_of_memory_is_not_held_against_a_kernel(card, monkeypatch):
    from gpupca.passes.kernels import reading

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(reading, "pack", fail)
        with pytest.raises(torch.OutOfMemoryError):
            fitted(X)
    assert fitted(X).explain() == "covariance, split float16 by Triton, 1 pass"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_without_triton_cublas_multiplies_16_bit_rows_that_have_a_small_mean(monkeypatch, dtype):
    simulated_card.install(H100, monkeypatch, core=tensor_cores.HOPPER, fresh=True)
    base = with_deviations(8192, np.arange(1, 25) ** -0.5)
    inputs = [base, np.sign(base) * 0.37, np.abs(base), *(base + m for m in (0.3, 1, 2, 30))]
    fits = [fitted(values.astype(dtype), 8).explain() for values in inputs]
    assert fits[0] == fits[1] == "covariance, 16-bit as stored by cuBLAS, 1 pass"
    assert fits[-1] == "covariance, float64 by cuBLAS, 1 pass"


def test_a_transform_goes_on_where_torch_cannot_take_the_arrays(card, monkeypatch):
    def fail(_):
        raise RuntimeError("no kernel image is available for execution on the device")

    pca = PCA(3).fit(X)
    monkeypatch.setattr(card, "as_tensor", fail)
    assert_allclose(pca.transform(torch.from_numpy(X)), pca.transform(X), atol=1e-5)
    assert "no kernel image" in pca.explain()
