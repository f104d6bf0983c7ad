"""Self-tests: a GPU's low-precision products are compared with float64 before their first use."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupca.backends.arithmetic import FLOAT32_BOUND, TENSOR_CORE_BOUND, ErrorBound
from gpupca.backends.base import Backend, HostArray


class AccuracyError(Exception):
    """A pass or a solver cannot vouch for its result, so the caller must try a safer one.

    `model` is a result that is within the contract, to be used if nothing safer succeeds.
    """

    def __init__(self, reason: str, model: Any = None) -> None:
        super().__init__(reason)
        self.reason, self.model = reason, model


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


class SelfTests:
    """The result of each named self-test, for each device of this process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._verdicts: dict[tuple[Backend, str], str] = {}

    def failure(self, backend: Backend, name: str, check: Callable[[], object]) -> str:
        """Run `check` once for this name, and return why it failed, or "" if it passed."""
        with self._lock:
            if (backend, name) not in self._verdicts:
                try:
                    with backend.scope():
                        check()
                except Exception as error:  # A compiler may raise anything.
                    self.disable(backend, name, error)
                else:
                    self._verdicts[backend, name] = ""
            return self._verdicts[backend, name]

    def disable(self, backend: Backend, name: str, error: Exception) -> str:
        """Disable the named code and return why. A lack of memory may pass, so it is raised."""
        if is_out_of_memory(error):
            raise error
        cause = str(error).strip().rpartition("\n")[2]
        if not isinstance(error, AccuracyError):
            cause = f"it raised {type(error).__name__}: {cause}"
        self._verdicts[backend, name] = failure = f"{name} is not used on {backend.name}: {cause}"
        return failure

    def failures(self) -> list[str]:
        return [failure for failure in list(self._verdicts.values()) if failure]


SELF_TESTS = SelfTests()


def self_test_columns(rows: int, width: int) -> HostArray:
    """Return random, constant and sign-valued columns. Random ones alone would hide a bias."""
    columns = np.random.default_rng(0).standard_normal((rows, width))
    columns[:, 1::3] = 1
    columns[:, 2::3] = np.sign(columns[:, 2::3])
    return np.asarray(columns * np.linspace(1, 2, width, endpoint=False) / 3)


def require_within(found: HostArray, expected: HostArray, allowed: HostArray | float) -> None:
    excess = float(np.max(np.abs(found - expected) / (allowed + np.finfo(np.float64).tiny)))
    if not excess <= 1:
        raise AccuracyError(f"its error against float64 was {excess:.2g} times what it states")


def require_squares_within(
    found: HostArray, expected: HostArray, bound: ErrorBound, noise: HostArray | float = 0.0
) -> None:
    """Raise unless each entry of `Y.T @ Y` is within the bound, and so is the trace.

    `noise` bounds how far stochastic rounding may move each column in any one direction.
    """
    norms, trace = np.sqrt(expected.diagonal()), expected.trace()
    of_noise = np.outer(norms, np.broadcast_to(noise, norms.shape))
    product_errors = bound.column_factor * bound.unit * np.outer(norms, norms)
    require_within(found, expected, product_errors + of_noise + of_noise.T)
    of_trace = bound.trace_factor * bound.unit * trace + 2 * np.linalg.norm(of_noise.diagonal())
    require_within(found.trace(), trace, float(of_trace))


def multiplies_well(backend: Backend, library: str, dtype: str, rows: int) -> bool:
    """Tell whether the library's symmetric products in this dtype are within their error bound."""

    def check() -> None:
        block = backend.asarray(self_test_columns(rows, 192), dtype)
        exact = backend.to_host(block).astype(np.float64)
        found = backend.to_host(backend.symmetric_product(block)).astype(np.float64)
        bound = FLOAT32_BOUND if dtype == "float32" else TENSOR_CORE_BOUND
        require_squares_within(found, exact.T @ exact, bound)

    return not SELF_TESTS.failure(backend, f"{library}'s {dtype} product", check)
