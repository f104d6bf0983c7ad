"""Files, as arrays and metadata. pyarrow and torch load only for the formats that need them."""

from gpupca.io.dataset import read

__all__ = ["read"]
