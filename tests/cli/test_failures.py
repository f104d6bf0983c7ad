import os
import signal
from pathlib import Path

import numpy as np
import pytest

from gpupca.cli import main
from gpupca.estimators.pca import PCA
from tests.cli.data import ROWS, write_shards


@pytest.fixture
def fails(run, refused):
    """The same as `refused`, beside shards, a model and old scores."""
    write_shards()
    run("fit in -k 2 -o m.safetensors")
    run("reduce in -k 1 -o old.npy")
    return refused


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("reduce in -o in/s1.npy", "overwrite the input"),
        ("reduce in -o in/", "overwrite the input"),
        ("reduce in -o in/../in/s1.npy", "overwrite the input"),
        ("transform m.safetensors in -o m.safetensors", "overwrite the input"),
        ("reduce in -o r.safetensors --model r.safetensors", "Two outputs"),
        ("reduce in -o out/ --format safetensors --model out/s0.safetensors", "Two outputs"),
        ("reduce in -o in/s1.npy --overwrite", "overwrite the input"),
        ("transform m.safetensors in -o m.safetensors --overwrite", "overwrite the input"),
        ("reduce in -o r.xlsx", "end its name"),
        ("reduce in -o r.npy --format csv", "does not end in .csv"),
        ("reduce in -o absent/r.npy", "absent is not a folder"),
        ("reduce in -o r.npy --model absent/m.safetensors", "absent is not a folder"),
        ("reduce in -o old.npy/", "old.npy is not a folder"),
        ("reduce in -o r.npy --dtype bfloat16", "cannot hold bfloat16"),
        ("reduce absent.npy -o r.npy", "absent.npy does not exist"),
        ("reduce in -k 9 -o r.npy", "n_components"),
        ("reduce in --sample 1 -o r.npy", "at least 2 rows"),
        ("reduce in --device cuda:99 -o r.npy", "cuda"),
        ("transform m.safetensors in --device cuda:99 -o out/", "cuda"),
        ("reduce m.safetensors -o r.npy", "is a gpupca model"),
        ("transform in/s0.npy in -o r.npy", "s0.npy"),
    ],
)
def test_bad_requests(fails, command, message):
    assert message in fails(command)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_known_through_a_link(fails, link):
    link("in/s0.npy", "link.npy")
    assert "overwrite the input" in fails("reduce in -o link.npy")


@pytest.mark.parametrize("command", ["reduce in", "transform m.safetensors in"])
def test_bad_shards(fails, command):
    np.save("in/s2.npy", ROWS[:, :7])
    assert "s2.npy has 7 columns" in fails(f"{command} -o old.npy --overwrite")
    Path("in/s2.npy").write_bytes(Path("in/s0.npy").read_bytes()[:-9])
    assert "s2.npy is truncated" in fails(f"{command} -o old.npy --overwrite")
    np.save("in/s2.npy", np.r_[ROWS, ROWS * np.nan])
    assert "s2.npy, row 240" in fails(f"{command} -o old.npy --overwrite")


def test_a_model_of_another_width(fails):
    np.save("a.npy", ROWS[:, :7])
    assert "the model m.safetensors has 8" in fails("transform m.safetensors a.npy -o r.npy")


def test_scores_that_overflow_their_dtype(fails):
    write_shards(ROWS * 1e6)
    assert "too large for float16" in fails("reduce in --dtype float16 -o r.npy")


def test_kept_columns_need_a_table(fails):
    np.savez("a.npz", x=ROWS, id=np.arange(240))
    assert "no place for the column 'id'" in fails("reduce a.npz --keep id -o r.npy")


@pytest.mark.parametrize("output", ["old.npy", "old.csv", "old.parquet", "old.safetensors", "out/"])
@pytest.mark.parametrize("command", ["reduce in", "reduce in --model m.safetensors"])
def test_a_full_disk(run, fails, command, output):
    resource = pytest.importorskip("resource")
    run(f"reduce in -k 1 -o {output} --overwrite")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = fails(f"{command} -o {output} --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Could not write {Path(output)}" in message
    assert ".partial" not in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_in_the_second_shard(fails, monkeypatch, number):
    transform, calls = PCA.transform, iter(range(99))

    def interrupted(self, X):
        if next(calls) == 3:
            signal.raise_signal(number)
        return transform(self, X)

    monkeypatch.setattr(PCA, "transform", interrupted)
    # A shell starts its background jobs with Ctrl-C ignored.
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        assert "interrupted" in fails("reduce in --model m.safetensors -o old.npy --overwrite", 130)
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("flags", ["-k 0", "-k 1.5", "-k 1.0", "-k x", "--sample 0", "-o r.npy"])
def test_bad_options_are_usage_errors(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"fit a.npy -o m.safetensors {flags}".split())
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err
