"""Compile the kernels for one card with no GPU: `python -m tests.backends.compile_kernels 9 0`.

The passes run on tensors that have no memory, so each kernel is compiled with just the arguments
that it gets in a fit. It prints what each one needs, as a line of JSON.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gpupca.backends import MatmulPrecision, pytorch
from gpupca.backends.weights import Weights, WeightTotals
from gpupca.data.matrix import Matrix
from gpupca.data.precision import PRECISIONS
from gpupca.passes.blocks import Affine
from gpupca.passes.kernels.passes import KernelPasses
from tests.support.simulated_card import Card


def resources(kernel):
    with NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "uses_tensor_cores": "mma" in ptx,
        # Each chain of products starts from a constant, and not from the loop's running sum.
        "sums_outside": bool(re.search(r"tt\.dot %\w+, %\w+, %cst", kernel.asm["ttir"])),
        "loads_ahead": "cp.async" in ptx,
    }


def compile_instead_of_running(capability, compiled):
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run = JITFunction.run

    def only_compile(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = only_compile


def launch_usual_cases(card, is_thorough):
    def rows(shape, dtype, is_weighted=False, by_columns=False):
        array = torch.empty(shape[::-1] if by_columns else shape, dtype=dtype, device="meta")
        weights = (
            Weights(card.zeros(shape[:1]), card, WeightTotals(1.0, 1, 0.0, 1.0))
            if is_weighted
            else None
        )
        matrix = Matrix.of(array.T if by_columns else array, card, PRECISIONS["float32"])
        return replace(matrix, weights=weights)

    def every_pass(rows, factors):
        vector, count = np.ones(rows.width), 16 if factors is None else 21
        split.moments(rows, vector, vector)
        rounded.gram(rows, vector, factors, 1.0)
        split.moments(rows, vector, diagonal=True)
        split.row_norms(rows, vector)
        split.scatter_product(rows, vector, factors, np.ones((rows.width, count)), np.ones(count))
        prepared = split.prepare(Affine(np.ones((count, rows.width)), vector, 0 * vector))
        split.project(rows, prepared, False, "float32")

    tiers = MatmulPrecision.STORED, MatmulPrecision.ROUNDED, MatmulPrecision.SPLIT
    stored, rounded, split = (KernelPasses(card, tier, is_self_test=True) for tier in tiers)
    stored.moments(rows((8192, 1024), torch.bfloat16), None)
    rounded.moments(rows((8192, 768), torch.bfloat16, is_weighted=True), None, np.ones(768))
    every_pass(rows((8192, 768), torch.float32), None)
    if is_thorough:
        every_pass(rows((1001, 141), torch.float16, True, by_columns=True), np.ones(141))
        every_pass(rows((1, 48), torch.float32), None)
        every_pass(rows((8192, 768), torch.float64), None)


def main():
    capability, compiled = (int(sys.argv[1]), int(sys.argv[2])), {}
    compile_instead_of_running(capability, compiled)
    card = Card(capability, device="meta")
    card.number, pytorch.on_device = lambda scalar: 1.0, lambda device: card
    launch_usual_cases(card, is_thorough="--thorough" in sys.argv)
    for kernel in compiled.values():
        print(json.dumps(resources(kernel)))


if __name__ == "__main__":
    main()
