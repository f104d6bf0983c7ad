"""Break each accuracy guard in turn, and check that a test fails.

    python -m tests.contract.guards [PART OF A GUARD'S NAME]...

The file is also the pytest plugin that does the breaking, in a process of its own for each guard.
"""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pkgutil import resolve_name

import pytest

INF, HUGE = float("inf"), 2**40


def always(result):
    return lambda *_, **__: result


# Each guard has the value that breaks it, and the tests that must notice.
GUARDS = {
    "solvers.krylov._symmetric_enough": (always(True), "solvers/test_guards.py"),
    "solvers.accuracy.meets_contract": (always(True), "solvers"),
    "solvers.accuracy.in_range": (always(True), "solvers"),
    "solvers.accuracy.CLEAR_OF_ERROR": (1e-300, "solvers/test_guards.py"),
    "solvers.accuracy._stochastic_errors": (always(0.0), "solvers/test_guards.py"),
    "solvers.accuracy.dropped_errors": (always((0.0, 0.0)), "solvers model"),
    "solvers.accuracy.contract_tolerance": (always(lambda values: values * 1e-2), "solvers"),
    "solvers.qr.has_small_columns": (always(False), "model/test_noise_rule.py"),
    "solvers.qr.QR_ERROR": (0, "model/test_noise_rule.py"),
    "solvers.qr.CORRECTIONS": (0, "model/test_noise_rule.py"),
    "solvers.eigen.krylov._has_cluster": (always(False), "solvers/test_guards.py"),
    "solvers.eigen.subspace.PLATEAU_WIDTH": (-1, "solvers/test_guards.py"),
    "solvers.eigen.krylov.GUESS_NOISE": (0.0, "solvers/test_guards.py"),
    "solvers.eigen.krylov.LAST_RATIO": (0.0, "solvers data"),
    "solvers.eigen.subspace.HARMLESS_GROWTH": (INF, "solvers/test_guards.py"),
    "solvers.eigen.subspace.MOST_GROWTH": (INF, "solvers/test_guards.py"),
    "moments.moments.median_row": (lambda m: m.storage.f64.zeros((m.width,)), "solvers"),
    "moments.r_factor.LEAST_RESOLVED": (0.0, "moments/test_r_factor.py"),
    "moments.r_factor._are_constant": (always(True), "moments/test_r_factor.py"),
    "passes.stream.SAFE_VALUE": (INF, "data/test_batches.py"),
    "model.projection.SCORE_TOLERANCE": (1e300, "solvers model"),
    "model.fitted.Model.check_no_hidden_column": (always(None), "model/test_noise_rule.py"),
    "model.fitted.Model.check_no_overflow": (always(None), "data/test_errors.py"),
    "data.precision.LOST_FRACTION": (INF, "model/test_noise_rule.py"),
    "passes.sparse.short_columns": (
        lambda block: [(slice(None), block)],
        "data/test_sparse_products.py",
    ),
    "backends.integers.rounded_off": (always(None), "data/test_long_integers.py"),
    "backends.base.SUM_ROWS": (2**20, "solvers"),
    "backends.base.PRODUCT_ROWS": (2**20, "solvers/test_guards.py"),
    "backends.base.FLOAT64_RUN": (HUGE, "moments/test_r_factor.py"),
    "moments.r_factor.MOST_LEAVES": (1, "moments/test_r_factor.py"),
    "backends.base.LEAST_FLOAT32_COLUMNS": (0, "solvers/test_guards.py"),
    "moments.r_factor.update_factor": (
        lambda b, top, rows: b.r_factor(rows if top is None else b.xp.concat([top, rows])),
        "contract",
    ),
    "passes.blocks.SCORE_COLUMNS": (HUGE, "solvers model"),
    "backends.digits._dither": (
        lambda gpu, length: gpu.zeros((length,)) + (2**52 + 0x8080_8080_8080),
        "backends/test_digits.py",
    ),
    "backends.checks.require_within": (always(None), "backends/test_checks.py"),
    "backends.pytorch._ieee": (always(nullcontext()), "backends/test_torch_state.py"),
    "pairwise.pairs.CANCELLED": (-INF, "pairwise"),
    "pairwise.kernel_pca.SINGLE_ERROR": (0.0, "pairwise"),
    "pairwise.preimage.WORST_RESIDUAL": (INF, "pairwise"),
}


@pytest.fixture(autouse=True)
def broken_guard(monkeypatch):
    """Replace the guard where it is defined, and wherever it has been imported."""
    guard = os.environ["BROKEN_GUARD"]
    place, _, name = f"gpupca.{guard}".rpartition(".")
    owner = resolve_name(place)
    sound = getattr(owner, name)
    modules = [module for key, module in sys.modules.items() if key.startswith("gpupca.")]
    for holder in [owner, *modules]:
        if vars(holder).get(name) is sound:
            monkeypatch.setattr(holder, name, GUARDS[guard][0])


def first_failure(guard):
    paths = [f"tests/{path}" for path in GUARDS[guard][1].split()]
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "tests.contract.guards", *paths]
    environment = os.environ | {"BROKEN_GUARD": guard, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    failure = re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE)
    return failure and failure[1]


def main(parts):
    missed = 0
    for guard in GUARDS:
        if not parts or any(part in guard for part in parts):
            failure = first_failure(guard)
            missed += not failure
            print(f"{guard}: {failure or 'NO TEST FAILED'}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
