"""One thread a range of rows, in place of the BLAS's own threads and within their limit."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gpupca.backends.switch import SharedSwitch


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def blas_is_openblas() -> bool:
    libraries = _blas().lib_controllers
    return bool(libraries) and all(library.internal_api == "openblas" for library in libraries)


def _current_limit() -> int:
    return min((library.get_num_threads() for library in _blas().lib_controllers), default=1)


@contextmanager
def _single_threaded() -> Iterator[int]:
    before = _current_limit()
    with _blas().limit(limits=1):
        yield before


single_threaded_blas = SharedSwitch(_single_threaded)


def thread_limit() -> int:
    """The threads that the caller allows the BLAS, whether or not a fit has borrowed them."""
    with single_threaded_blas.lock:
        return single_threaded_blas.value or _current_limit()


@cache
def _pool() -> ThreadPoolExecutor:
    """Threads start when none is idle, and stay: a new one begins on its parent's core."""
    return ThreadPoolExecutor(2**12, "gpupca")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_shared(
    work: Callable[[Iterable[slice]], Any], spans: Sequence[slice], workers: int
) -> list[Any]:
    """Shares are fixed in advance, so the rounding does not depend on which thread is quicker."""
    abandoned = threading.Event()

    def run(worker: int) -> Any:
        share = spans[len(spans) * worker // workers : len(spans) * (worker + 1) // workers]
        with np.errstate(all="ignore"):
            return work(takewhile(lambda _: not abandoned.is_set(), share))

    with single_threaded_blas():
        others = [_pool().submit(run, worker) for worker in range(1, workers)]
        try:
            return [run(0), *(other.result() for other in others)]
        finally:
            abandoned.set()
            wait(others)
