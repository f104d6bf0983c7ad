"""When the Triton kernels take over from library products, and what turns them off."""

import numpy as np
import pytest

import gpupca
from gpupca import PCA
from gpupca.backends.checks import SELF_TESTS
from gpupca.data.matrix import ArrayReader
from gpupca.passes import dispatch
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from tests.support import simulated_card  # noqa: E402

X = (with_deviations(3000, np.arange(1, 49) ** -0.5) + 0.1).astype(np.float32)
LIBRARY, KERNELS = "float64 by cuBLAS", "split float16 by Triton"


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(SELF_TESTS, "_verdicts", {})
    return simulated_card.install(simulated_card.H100, monkeypatch, has_triton=True, fresh=True)


def fit():
    pca = PCA(3, svd_solver="covariance").fit(torch.from_numpy(X))
    assert_contract(pca, X)
    return pca


@pytest.mark.parametrize("mode", ["", "auto", "never"])
def test_a_first_fit_and_transform_load_no_kernels(card, monkeypatch, mode):
    monkeypatch.setenv("GPUPCA_KERNELS", mode)
    monkeypatch.setattr(dispatch, "load_kernels", lambda _: pytest.fail("Triton was loaded"))
    pca = fit()
    pca.transform(torch.from_numpy(X))
    assert LIBRARY in pca.explain()


def test_kernels_take_over_once_they_would_have_repaid_their_start(card, monkeypatch, tmp_path):
    monkeypatch.delenv("GPUPCA_KERNELS")
    fit()
    monkeypatch.setattr(dispatch, "STARTUP_SECONDS", 2.5 * dispatch._forgone[card])
    assert LIBRARY in fit().explain()
    fit().save(tmp_path / "model")
    assert KERNELS in gpupca.load(tmp_path / "model").explain()
    monkeypatch.setenv("GPUPCA_KERNELS", "never")
    assert LIBRARY in fit().explain()


def test_an_unknown_mode_is_refused(card, monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNELS", "1")
    with pytest.raises(ValueError, match="auto, always or never"):
        fit()


def test_a_failed_read_does_not_turn_a_kernel_off(card, monkeypatch):
    assert KERNELS in fit().explain()
    read = ArrayReader.read

    def failing(reader, rows, columns):
        if rows.stop == len(X):
            raise OSError("the store is offline")
        return read(reader, rows, columns)

    with monkeypatch.context() as patch:
        patch.setattr(ArrayReader, "read", failing)
        with pytest.raises(OSError, match="offline"):
            fit()
    assert fit().explain() == f"covariance, {KERNELS}, 1 pass"


def test_memory_that_another_library_has_cached_is_no_lack_of_memory(card, monkeypatch):
    from gpupca.passes.kernels import reading

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    fit()
    with monkeypatch.context() as patch:
        patch.setattr(card, "release_cached_memory", lambda: True)  # as CuPy's backend does
        patch.setattr(reading, "pack", fail)
        assert fit().arithmetic_ == "float64"
    assert fit().explain() == f"covariance, {KERNELS}, 1 pass"


def test_the_long_self_test_takes_two_turns_of_the_outer_loop(card):
    from gpupca.passes.kernels import operand, self_tests, symmetric

    assert self_tests.LONG[0] > symmetric.FLOAT32_TERMS * operand.LARGE_GPUS.depth
