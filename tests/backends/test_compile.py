"""Each kernel compiles for each kind of card, and fits in it. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

# The shared memory that one program may have, in KiB, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
KERNELS = {"band", "length", "triangle", "unfold", "product"}


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids=str)
def test_the_kernels_fit_the_gpu(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.compile_kernels", *map(str, capability)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * SHARED_MEMORY[capability], kernel
        if kernel["name"] in ("triangle_kernel", "product_kernel"):
            assert kernel["uses_tensor_cores"], kernel
            assert kernel["sums_outside"], kernel
            assert kernel["loads_ahead"], kernel
