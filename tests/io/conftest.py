import pytest


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Make a few dozen rows span several batches."""
    monkeypatch.setattr("gpupca.io.shard.BATCH_VALUES", 64)
    monkeypatch.setattr("gpupca.io.csv_file._BLOCK_CHARACTERS", 512)
