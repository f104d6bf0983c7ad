"""A process-wide setting that overlapping calls can change and restore safely."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedSwitch(Generic[T]):
    """The first user enters the setting's context, and the last one leaves it."""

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
