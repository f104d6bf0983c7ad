import signal
from pathlib import Path

import numpy as np
import pytest

import gpupca
from tests.cli.data import ROWS, assert_scores, expected_scores, snapshot, write_shards

TRANSFORM = "transform m.safetensors in -o out/"


@pytest.fixture(autouse=True)
def fitted(run):
    write_shards()
    run("fit in -k 3 -o m.safetensors")


def scores():
    return np.concatenate([np.load(f"out/s{number}.npy") for number in range(3)])


def inodes():
    return [Path(f"out/s{number}.npy").stat().st_ino for number in range(3)]


def test_reduce_writes_a_file_a_shard_in_the_format_asked(run):
    run("reduce in -k 3 -o out/ --format csv")
    parts = [np.loadtxt(f"out/s{number}.csv", delimiter=",", skiprows=1) for number in range(3)]
    assert_scores(np.concatenate(parts), expected_scores(ROWS, 3))


@pytest.mark.parametrize("name", ["npy", "safetensors", "csv", "parquet"])
def test_a_shard_of_no_rows_gives_a_file_of_no_rows(run, name):
    if name == "parquet":
        pytest.importorskip("pyarrow")
    np.save("in/s3.npy", ROWS[:0])
    run(f"{TRANSFORM} --format {name}")
    written = gpupca.read(f"out/s3.{name}")
    assert (written.n_rows, written.width) == (0, 3)


def test_a_rerun_resumes_after_a_bad_shard(run):
    np.save("in/s2.npy", ROWS[160:] * np.nan)
    assert "s2.npy, row 0" in run(TRANSFORM, 1).err
    assert sorted(path.name for path in Path("out").glob("*.npy*")) == ["s0.npy", "s1.npy"]
    first = Path("out/s0.npy").stat().st_ino
    np.save("in/s2.npy", ROWS[160:])
    assert "2 files, finished" in run(TRANSFORM).out
    assert inodes()[0] == first
    assert_scores(scores(), expected_scores(ROWS, 3))
    before = snapshot()
    assert "3 files, finished" in run(TRANSFORM).out
    assert snapshot() == before


@pytest.mark.parametrize(
    ("change", "flags", "rewritten"),
    [
        (lambda run: run("fit in -k 3 --whiten -o m.safetensors"), "", [True] * 3),
        (lambda run: None, "--dtype float16", [True] * 3),
        (lambda run: np.save("in/s1.npy", ROWS[:80]), "", [False, True, False]),
        (lambda run: Path("out/s2.npy").write_bytes(b"cut"), "", [False, False, True]),
    ],
    ids=["model", "option", "input", "output"],
)
def test_a_rerun_skips_nothing_that_is_stale(run, change, flags, rewritten):
    run(TRANSFORM)
    before = inodes()
    change(run)
    run(f"{TRANSFORM} {flags}")
    assert [old != new for old, new in zip(before, inodes(), strict=True)] == rewritten


def test_a_failed_run_does_not_mix_two_models(run):
    run(TRANSFORM)
    run("fit in -k 3 --whiten -o m.safetensors")
    np.save("in/s2.npy", ROWS[160:] * np.nan)
    before = snapshot()
    run(TRANSFORM, 1)
    assert snapshot() == before


def test_outputs_of_other_inputs_are_pointed_out(run):
    assert "also holds" not in run(TRANSFORM).out
    Path("in/s2.npy").unlink()
    assert "also holds 's2.npy'" in run(TRANSFORM).out


def test_a_model_in_the_input_folder_is_not_read_as_rows(run):
    run("fit in -k 3 -o in/m.safetensors")
    assert "'m.safetensors'" in run("transform in/m.safetensors in -o out/").out
    assert_scores(scores(), expected_scores(ROWS, 3))


def test_an_interruption_among_the_renames_does_not_mix_two_models(run, monkeypatch):
    run("reduce in -k 3 --whiten -o out/")
    rename = Path.replace

    def interrupted(source, target):
        rename(source, target)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Path, "replace", interrupted)
    run(TRANSFORM)
    assert_scores(scores(), expected_scores(ROWS, 3))
