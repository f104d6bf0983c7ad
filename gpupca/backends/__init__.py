"""The array libraries and devices, behind one set of primitives."""

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend, HostArray, backend_of
from gpupca.backends.devices import backend_on
from gpupca.backends.host import HOST

__all__ = ["HOST", "Array", "Backend", "HostArray", "Products", "backend_of", "backend_on"]
