"""The comparison with float64 that a device's narrow products pass before their first use."""

import threading
from collections.abc import Callable

import numpy as np

from gpupca.backends.arithmetic import FLOAT32_BOUND, TENSOR_CORE_BOUND, ErrorBound
from gpupca.backends.base import Backend, HostArray
from gpupca.backends.lookup import is_out_of_memory


class Inaccurate(Exception):
    """A product erred by more than its pass states."""


class Checks:
    """The verdict on each named piece of code, for each device of this process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._verdicts: dict[tuple[Backend, str], str] = {}

    def fault(self, backend: Backend, name: str, check: Callable[[], object]) -> str:
        """Return why this code must not be used, or "" if `check` passed. It is run only once."""
        with self._lock:
            if (backend, name) not in self._verdicts:
                try:
                    with backend.scope():
                        check()
                except Exception as error:  # A compiler may raise anything.
                    self.condemn(backend, name, error)
                else:
                    self._verdicts[backend, name] = ""
            return self._verdicts[backend, name]

    def condemn(self, backend: Backend, name: str, error: Exception) -> str:
        """Record and return why this code failed. A lack of memory is raised, and not recorded."""
        if is_out_of_memory(error):
            raise error
        cause = str(error).strip().rpartition("\n")[2]
        if not isinstance(error, Inaccurate):
            cause = f"it raised {type(error).__name__}: {cause}"
        self._verdicts[backend, name] = fault = f"{name} is not used on {backend.name}: {cause}"
        return fault

    def faults(self) -> list[str]:
        return [fault for fault in list(self._verdicts.values()) if fault]


CHECKS = Checks()


def trial_columns(rows: int, width: int) -> HostArray:
    """Return random, constant and sign-valued columns. Random ones alone would hide a bias."""
    columns = np.random.default_rng(0).standard_normal((rows, width))
    columns[:, 1::3] = 1
    columns[:, 2::3] = np.sign(columns[:, 2::3])
    return np.asarray(columns * np.linspace(1, 2, width, endpoint=False) / 3)


def require_within(found: HostArray, expected: HostArray, allowed: HostArray | float) -> None:
    excess = float(np.max(np.abs(found - expected) / (allowed + np.finfo(np.float64).tiny)))
    if not excess <= 1:
        raise Inaccurate(f"its error against float64 was {excess:.2g} times what it states")


def require_squares_within(
    found: HostArray, expected: HostArray, bound: ErrorBound, noise: HostArray | float = 0.0
) -> None:
    """Raise unless each entry of `Y.T @ Y` is within the bound, and so is the trace.

    `noise` is how far the random rounding of its entries may move each column along any one line.
    """
    norms, trace = np.sqrt(expected.diagonal()), expected.trace()
    of_noise = np.outer(norms, np.broadcast_to(noise, norms.shape))
    of_products = bound.of_columns * bound.unit * np.outer(norms, norms)
    require_within(found, expected, of_products + of_noise + of_noise.T)
    of_trace = bound.of_trace * bound.unit * trace + 2 * np.linalg.norm(of_noise.diagonal())
    require_within(found.trace(), trace, float(of_trace))


def multiplies_well(backend: Backend, library: str, dtype: str, rows: int) -> bool:
    """Tell whether the library's symmetric products in this dtype are within their error bound."""

    def check() -> None:
        block = backend.put(trial_columns(rows, 192), dtype)
        exact = backend.to_host(block).astype(np.float64)
        found = backend.to_host(backend.symmetric_product(block)).astype(np.float64)
        bound = FLOAT32_BOUND if dtype == "float32" else TENSOR_CORE_BOUND
        require_squares_within(found, exact.T @ exact, bound)

    return not CHECKS.fault(backend, f"{library}'s {dtype} product", check)
