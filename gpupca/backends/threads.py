"""Threads that each take a run of row blocks, in place of the BLAS's own and within its limit."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import takewhile
from typing import Any, Generic, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class SharedSwitch(Generic[T]):
    """A process-wide setting. Of overlapping calls, the first sets it and the last restores it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[T]]) -> None:
        self.lock = threading.Lock()
        self.value: T | None = None
        self._setting = setting
        self._users = 0
        self._entered = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self._users == 0:
                self.value = self._entered.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with self.lock:
                self._users -= 1
                if self._users == 0:
                    self.value = None
                    self._entered.close()


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def blas_is_openblas() -> bool:
    libraries = _blas().lib_controllers
    return bool(libraries) and all(library.internal_api == "openblas" for library in libraries)


@cache
def _libraries(per_thread: bool) -> list[Any]:
    """Return the BLAS libraries in which each thread has a limit of its own, or else the others."""

    def is_per_thread(library: Any) -> bool:
        return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"

    return [library for library in _blas().lib_controllers if is_per_thread(library) == per_thread]


def _current_limit() -> int:
    return min((library.get_num_threads() for library in _blas().lib_controllers), default=1)


def _set_limit(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # threadpoolctl 3.8 then ignores all other threads, one of which may have to restore the limit.
    getattr(library, "clear_controlling_thread", lambda: None)()


@contextmanager
def _single_threaded(per_thread: bool) -> Iterator[None]:
    limits = [(library, library.get_num_threads()) for library in _libraries(per_thread)]
    changed = [(library, count) for library, count in limits if count > 1]
    try:
        for library, _ in changed:
            _set_limit(library, 1)
        yield
    finally:
        for library, count in changed:
            _set_limit(library, count)


@contextmanager
def _borrowing_threads() -> Iterator[int]:
    """Hold the process-wide BLAS libraries to one thread, and yield their earlier limit."""
    before = _current_limit()
    with _single_threaded(per_thread=False):
        yield before


_process_wide = SharedSwitch(_borrowing_threads)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    with _process_wide(), _single_threaded(per_thread=True):
        yield


def thread_limit() -> int:
    """Return how many threads the caller allows the BLAS, even while a fit has borrowed them."""
    with _process_wide.lock:
        return _process_wide.value or _current_limit()


def borrowed() -> int:
    """Return how many threads a fit has taken from the BLAS, or 0 while the BLAS has them."""
    return _process_wide.value or 0


@cache
def _pool() -> ThreadPoolExecutor:
    """Return a pool that keeps its threads, since a new thread begins on its parent's core."""
    return ThreadPoolExecutor(2**12, "gpupca")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_partitioned(
    work: Callable[[Iterable[slice]], Any], slices: Sequence[slice], workers: int
) -> list[Any]:
    """Run `work` on fixed partitions, so that rounding does not depend on the threads' timing."""
    abandoned = threading.Event()

    def run(worker: int) -> Any:
        own = slices[len(slices) * worker // workers : len(slices) * (worker + 1) // workers]
        with np.errstate(all="ignore"), _single_threaded(per_thread=True):
            return work(takewhile(lambda _: not abandoned.is_set(), own))

    with single_threaded_blas():
        others = [_pool().submit(run, worker) for worker in range(1, workers)]
        try:
            return [run(0), *(other.result() for other in others)]
        finally:
            abandoned.set()
            wait(others)
