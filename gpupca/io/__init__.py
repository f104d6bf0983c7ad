"""Read and write files. pyarrow and torch are imported only for the formats that need them."""

from gpupca.io.dataset import read

__all__ = ["read"]
