"""Array API libraries that have no backend of their own."""

from functools import cache

import array_api_compat as compat

from gpupca.backends.base import Array, Backend
from gpupca.backends.host import HOST


class Generic(Backend):
    @property
    def f64(self) -> Backend:
        return self if self.has_float64 else HOST


_on_device = cache(Generic)


def of_array(array: Array) -> Backend:
    return _on_device(compat.array_namespace(array), compat.device(array))
