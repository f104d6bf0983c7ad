"""The array libraries and devices, behind one set of primitives."""

from gpupca.backends.arithmetic import MatmulPrecision
from gpupca.backends.base import Array, Backend, HostArray
from gpupca.backends.host import HOST
from gpupca.backends.lookup import backend_of, backend_on

__all__ = ["HOST", "Array", "Backend", "HostArray", "MatmulPrecision", "backend_of", "backend_on"]
