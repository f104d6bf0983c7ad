from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpupca.cli import main
from tests.cli.data import X, snapshot


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpupca.io.shard.BATCH_VALUES", 400)

    def run(command, status=0, warnings=0):
        actual = main(command.split())
        out, err = capsys.readouterr()
        assert actual == status, err
        assert len(err.splitlines()) == (1 if status else warnings), err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(params=["held", "streamed"])
def either_way(request, monkeypatch):
    """Fit both as a small input is fitted, and as a large one."""
    if request.param == "streamed":
        monkeypatch.setattr("gpupca.cli.estimator._IN_MEMORY_BYTES", 0)


@pytest.fixture
def refused(run):
    """Run a command that must fail with one line, and change no file."""

    def refused(command, status=1):
        before = snapshot()
        message = run(command, status).err
        assert snapshot() == before
        return message

    return refused


@pytest.fixture
def shards(run):
    """The folder `old` has two thirds of X, and `new` the rest."""
    for folder, starts in ("old", (0, 200)), ("new", (400,)):
        Path(folder).mkdir()
        for start in starts:
            np.save(f"{folder}/{start}.npy", X[start : start + 200])
