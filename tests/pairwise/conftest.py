import pytest

from gpupca.backends import HOST, Backend, base
from gpupca.backends.host import Host


@pytest.fixture
def small_tiles(monkeypatch):
    """Split even a few rows into several tiles, of which the last is smaller."""
    monkeypatch.setattr(Host, "tile_side", 32)
    monkeypatch.setattr(Backend, "tile_side", 32)


@pytest.fixture
def free_memory(monkeypatch):
    """Return a function that sets the bytes that the host appears to have free."""

    def limit(size):
        monkeypatch.setattr(base, "ALWAYS_FITS", 0)
        monkeypatch.setattr(type(HOST), "free_memory", lambda self: size)

    return limit
