"""An output folder holds the scores of one model."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import gpupca
from gpupca.cli import main
from gpupca.cli.scoring import fingerprint
from gpupca.io.record import RECORD_NAME
from tests.cli.data import ROWS, assert_scores, expected_scores, write_shards

SCORES = expected_scores(ROWS, 3)
TRANSFORM = "transform m.safetensors in -o out/"
APPEND = "transform m.safetensors t.npy -o out/"


@pytest.fixture(autouse=True)
def written(run):
    write_shards()
    np.save("t.npy", ROWS[:10])
    run("reduce in -k 3 -o out/ --model m.safetensors")


def held(folder="out"):
    return np.concatenate(list(gpupca.read(folder)))


def test_a_second_corpus_with_the_same_names(run, refused):
    Path("in").rename("first")
    Path("second").mkdir()
    for number, part in enumerate(np.split(ROWS[::-1], 3)):
        np.save(f"second/s{number}.npy", part)
    for command in ("transform m.safetensors second -o out/", "reduce second -k 3 -o out/"):
        assert "s0.npy holds the scores of" in refused(command)
    run("transform m.safetensors second -o out/ --overwrite")
    assert_scores(held(), SCORES[::-1])


def test_a_corpus_that_has_moved_is_the_same_corpus(run):
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    shutil.rmtree("in")
    run("transform m.safetensors moved t.npy -o copy/")
    assert_scores(held("copy"), np.r_[SCORES, SCORES[:10]])


def test_the_same_model_appends_when_the_first_inputs_are_gone(run):
    shutil.rmtree("in")
    run(f"{APPEND} --device cpu")
    assert_scores(held(), np.r_[SCORES, SCORES[:10]])


@pytest.mark.parametrize(
    "refit",
    [
        "in -k 2",
        "in -k 3 --whiten",
        "in -k 3 --normalize",
        "in -k 3 --no-center",
        "in -k 3 --standardize",
        "in -k 3 --sample 239",
        "in t.npy -k 3",
    ],
)
def test_another_model_does_not_append(run, refused, refit):
    run(f"fit {refit} -o m.safetensors")
    assert "which another model wrote" in refused(APPEND)
    assert "which another model wrote" in refused("transform m.safetensors in/s0.npy -o out/")
    for flags in ("", "--overwrite"):
        assert "move them" in refused(f"transform m.safetensors t.npy -o out/t.npy {flags}")


def test_a_fit_of_other_files_is_refused_before_it_starts(refused, monkeypatch):
    monkeypatch.delattr(gpupca.PCA, "fit")
    assert "which another model wrote" in refused("reduce t.npy -k 3 -o out/")


def test_another_dtype_does_not_append_unless_it_is_the_inputs_own(run, refused):
    assert "Pass --dtype float32" in refused(f"{APPEND} --dtype float16")
    run(f"{APPEND} --dtype float32")
    np.save("u.npy", ROWS[:10].astype(float))
    run("transform m.safetensors u.npy -o out/")
    assert_scores(held(), np.r_[SCORES, SCORES[:10], SCORES[:10]])


def test_a_refit_that_differs_in_the_last_bits_is_the_same_model(run):
    first = gpupca.load("m.safetensors")
    run(APPEND)
    run("reduce in/s2.npy in/s1.npy in/s0.npy -k 3 --svd-solver full -o out/ --model m.safetensors")
    assert fingerprint(gpupca.load("m.safetensors")) != fingerprint(first)
    first.save("m.safetensors")
    np.save("u.npy", ROWS[:5])
    run("transform m.safetensors u.npy -o out/")
    assert_scores(held(), np.r_[SCORES, SCORES[:10], SCORES[:5]])


def test_scores_of_zero_do_not_show_two_models_to_agree(run, refused):
    np.save("in/a.npy", np.zeros((5, 8), "f4"))
    run("reduce in -k 3 --no-center -o out/")
    run("fit t.npy -k 3 --no-center -o m.safetensors")
    assert "which another model wrote" in refused(APPEND)


def test_overwrite_removes_the_other_models_shards_and_nothing_else(run):
    np.save("out/ids.npy", np.arange(240))
    run("fit in -k 2 -o out/m.safetensors")
    out = run("transform out/m.safetensors t.npy -o out/ --overwrite").out
    assert "'s0.npy', 's1.npy', 's2.npy'" in out
    assert sorted(p.name for p in Path("out").glob("[!.]*")) == [
        "ids.npy",
        "m.safetensors",
        "t.npy",
    ]
    assert_scores(np.load("out/t.npy"), SCORES[:10, :2])


def test_a_failed_overwrite_removes_nothing(run, refused):
    run("fit in -k 2 -o m.safetensors")
    np.save("u.npy", ROWS * np.nan)
    assert "u.npy, row 0" in refused("transform m.safetensors t.npy u.npy -o out/ --overwrite")


def test_overwrite_removes_no_input_and_no_single_file(run, refused):
    assert "move them" in refused("reduce out -k 2 -o out/ --format csv --overwrite")
    run("transform m.safetensors t.npy -o out/queries.npy")
    assert "'queries.npy'" in refused("reduce in -k 2 -o out/ --overwrite")


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
def test_metadata_names_the_model_without_the_record(run, refused, suffix):
    pq = pytest.importorskip("pyarrow.parquet")
    run(f"reduce in -k 3 -o marked/ --format {suffix}")
    if suffix == "parquet":
        stored = pq.read_schema("marked/s0.parquet").metadata[b"gpupca.model"].decode()
    else:
        with safe_open("marked/s0.safetensors", "numpy") as file:
            stored = file.metadata()["gpupca.model"]
    assert stored in Path("out", RECORD_NAME).read_text()
    Path("marked", RECORD_NAME).unlink()
    run("fit in -k 2 -o n.safetensors")
    assert "another model" in refused(f"transform n.safetensors t.npy -o marked/ --format {suffix}")
    run(f"transform m.safetensors t.npy -o marked/ --format {suffix}")


@pytest.mark.parametrize(
    ("record", "refit"), [("", "-k 3 --whiten"), (f"\n{'0' * 64}", "-k 2")], ids=["none", "digests"]
)
def test_a_folder_whose_record_names_no_model(run, refused, record, refit):
    Path("out", RECORD_NAME).write_text(record)
    run(f"fit in {refit} -o n.safetensors")
    assert "s0.npy exists" in refused("transform n.safetensors in -o out/")
    for flags in ("", "--overwrite"):
        assert "no record of" in refused(f"transform n.safetensors t.npy -o out/ {flags}")
    run(TRANSFORM)
    run(APPEND)
    assert_scores(held(), np.r_[SCORES, SCORES[:10]])


def test_a_line_that_a_crash_cut_short_is_passed_over(run):
    with Path("out", RECORD_NAME).open("a") as file:
        file.write('\n{"name": "t.n')
    run(APPEND)
    assert "4 files, finished" in run("transform m.safetensors in t.npy -o out/").out


@pytest.mark.parametrize(("other", "status"), [("m", 0), ("n", 1)])
def test_two_runs_that_start_together(run, monkeypatch, other, status):
    run("fit in -k 3 --whiten -o n.safetensors")
    transform = gpupca.PCA.transform

    def overtaken(self, X):
        monkeypatch.setattr(gpupca.PCA, "transform", transform)
        assert main(f"transform {other}.safetensors t.npy -o new/".split()) == 0
        return transform(self, X)

    monkeypatch.setattr(gpupca.PCA, "transform", overtaken)
    run("transform m.safetensors in -o new/", status)
    assert len(held("new")) == (10 if status else 250)


KILLED = """
import os, pathlib, signal, sys
from gpupca.cli import main
rename = pathlib.Path.replace
def killed(source, target):
    rename(source, target)
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = killed
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
@pytest.mark.parametrize("command", ["reduce in -k 2", "transform n.safetensors in"])
def test_a_rerun_after_sigkill_finishes_and_leaves_nothing_behind(run, command):
    run("fit in -k 2 -o n.safetensors")
    assert subprocess.run([sys.executable, "-c", KILLED, *command.split(), "-o", "out/"]).returncode
    assert list(Path("out").glob("*.partial"))
    run(f"{command} -o out/")
    assert not list(Path().rglob("*.partial"))
    assert_scores(held(), SCORES[:, :2])


@pytest.mark.parametrize(
    "kind", ["PCA", "IncrementalPCA", "Whitening", "ClassicalMDS", "KernelPCA", "LinearAutoencoder"]
)
def test_every_kind_of_model_appends_to_its_own_scores_only(run, refused, kind):
    parameters = {} if kind == "Whitening" else {"n_components": 2}
    for name, rows in [("m", ROWS[:100]), ("n", ROWS[100:200])]:
        getattr(gpupca, kind)(**parameters).fit(rows).save(f"{name}.safetensors")
    run("transform m.safetensors in -o new/")
    assert "another model" in refused("transform n.safetensors t.npy -o new/")
    shutil.rmtree("in")
    run("transform m.safetensors t.npy -o new/")
