"""What a command loads, and when it looks for a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpupca import KernelPCA

PROGRAM = """
import gc, sys
from gpupca.backends import lookup
from gpupca.cli import main

lookup._may_have = lambda kind: True
sys.argv[1:] = ["demo"]
assert not main() and gc.isenabled()
loaded = {"torch", "cupy", "ml_dtypes", "matplotlib"} & sys.modules.keys()
assert not loaded, loaded
assert not main("reduce rows.npy --dtype bfloat16 -o scores.safetensors".split())
"""
ROWS = np.random.default_rng(0).normal(size=(200, 10))


def test_a_small_job_loads_slow_libraries_only_when_it_needs_them(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "start_seconds", "looks"),
    [
        ("reduce rows.npy -o out.npy", 1e-3, False),
        ("reduce rows.npy -o out.npy", 1e-6, True),
        ("fit rows.npy -o out.safetensors", 1e-3, False),
        ("fit rows.npy -o out.safetensors", 1e-6, True),
        ("fit rows.npy -o out.safetensors --device cpu", 1e-6, False),
        ("transform kernel.safetensors rows.npy -o out.npy", 1e-3, False),
        ("transform kernel.safetensors rows.npy -o out.npy", 5e-6, True),
        ("reduce rows.npy -o out.npy", 5e-6, False),
    ],
)
def test_only_a_job_that_repays_a_gpu_looks_for_one(
    run, monkeypatch, command, start_seconds, looks
):
    np.save("rows.npy", ROWS)
    KernelPCA(2, kernel="rbf").fit(ROWS).save("kernel.safetensors")
    searches = []
    monkeypatch.setattr("gpupca.backends.lookup._any_gpu", lambda: searches.append(command))
    monkeypatch.setattr("gpupca.cli.estimator._GPU_START_SECONDS", start_seconds)
    run(command)
    assert bool(searches) == looks
