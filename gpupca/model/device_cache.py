"""What a fitted model has already sent to each device, so that a repeated call uploads nothing."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpupca.backends import Backend

T = TypeVar("T")


class DeviceCache:
    """It is empty when it is pickled or deep-copied, as the devices may not be there."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCache, ()

    def get(self, backend: Backend, name: Hashable, make: Callable[[], T]) -> T:
        # Each sparse matrix has a backend of its own, so the key is the kind and the device.
        key = type(backend), backend.xp.__name__, backend.name, backend.has_float64, name
        found: T | None = self._kept.get(key)
        if found is None:
            with backend.lasting() as may_keep:
                found = make()
            if may_keep:
                self._kept[key] = found
        return found
