"""A GPU library that is installed but broken, as a package on the path of a new process."""

import ctypes
import os
import subprocess
import sys

import pytest

from gpupca.backends import HOST, backend_on, lookup
from gpupca.backends.lookup import GPU_LIBRARIES

PROGRAM = """
import numpy as np
from gpupca import PCA
from gpupca.backends import lookup
from gpupca.cli import main

lookup._may_have = lambda kind: True
X = np.random.default_rng(0).standard_normal((50, 4))
model = PCA(2, device="auto").fit(X)
assert model.device_ == "cpu"
np.testing.assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[:1:-1])
try:
    PCA(2, device="cuda").fit(X)
except ValueError as error:
    print(error)
np.save("rows.npy", X)
assert not main(["reduce", "rows.npy", "-k", "2", "-o", "scores.npy"])
assert np.load("scores.npy").shape == (50, 2)
"""


def test_libraries_that_cannot_load_cuda_leave_the_cpu(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcublas.so.12: cannot open')")
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "device='cuda' is not available: torch fails with OSError (libcudnn" in result.stdout
    assert "cupy fails with ImportError (libcublas.so.12" in result.stdout
    assert (tmp_path / "scores.npy").exists()


@pytest.mark.parametrize(
    ("platform", "present", "sought"),
    [
        ("linux", None, set()),
        ("linux", "libcuda.so.1", {"cuda"}),
        ("linux", "/dev/kfd", {"cuda"}),
        ("darwin", None, {"mps"}),
        ("win32", None, {"cuda"}),
    ],
)
def test_a_library_is_loaded_only_for_a_gpu_that_may_exist(monkeypatch, platform, present, sought):
    def load(name):
        if name != present:
            raise OSError(name)

    asked = set()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(ctypes, "CDLL", load)
        patch.setattr(os.path, "exists", lambda path: path == present)
        patch.setattr(lookup, "_may_have", lookup._may_have.__wrapped__)
        patch.setattr(lookup, "GPU_LIBRARIES", {"not_loaded_yet": ""})
        patch.setattr(lookup, "_look_up", lambda _, name: asked.add(name) or "has no such device")
        assert backend_on("auto") is HOST
    assert asked == sought


@pytest.fixture
def card(monkeypatch):
    """A new card whose tensors are on the CPU, as the only one that any library finds."""
    pytest.importorskip("torch")
    from tests.support.simulated_card import install

    card = install((8, 9), monkeypatch, fresh=True)
    monkeypatch.setattr(
        "gpupca.backends.pytorch.named", lambda name: card if name == "cuda" else None
    )
    monkeypatch.delitem(GPU_LIBRARIES, "cupy")
    return card


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def test_a_gpu_that_computes_is_found(card):
    assert backend_on("auto") is backend_on("cuda") is card


@pytest.mark.parametrize(
    "broken", ["gpupca.backends.pytorch.named", "torch.Tensor.__matmul__", "eigh"]
)
def test_a_gpu_that_fails_at_its_first_use_is_passed_over(card, monkeypatch, broken):
    fail = fail_with(RuntimeError("CUDA error: no kernel image"))
    if broken == "eigh":
        monkeypatch.setattr(card.xp.linalg, "eigh", fail)
    else:
        monkeypatch.setattr(broken, fail)
    assert backend_on("auto") is HOST
    with pytest.raises(ValueError, match=r"not available: torch fails .*no kernel image"):
        backend_on("cuda")


def test_a_gpu_that_was_full_is_tried_again(card, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(card.xp.linalg, "eigh", fail_with(MemoryError()))
        assert backend_on("auto") is HOST
    assert backend_on("auto") is card
