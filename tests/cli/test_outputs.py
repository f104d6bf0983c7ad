"""What a command may write, and the folders of scores that it keeps to one model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpupca
from gpupca.cli import main
from tests.cli.data import ROWS, assert_scores, expected_scores, snapshot, write_shards

SCORES = expected_scores(ROWS, 3)
TRANSFORM = "transform m.safetensors in -o out/"
APPEND = "transform m.safetensors t.npy -o out/"


@pytest.fixture(autouse=True)
def fitted(run):
    write_shards()
    np.save("t.npy", ROWS[:10])
    run("fit in -k 3 -o m.safetensors")


def held(path="out"):
    return np.concatenate(list(gpupca.read(path)))


@pytest.mark.parametrize(
    "command",
    [
        "fit in -o old.safetensors",
        "fit in -o notes.txt",
        "fit t.npy --update m.safetensors -o old.safetensors",
        "reduce in -o r.npy --model old.safetensors",
        "reduce in -o old.csv",
        "reduce in/s1.npy -o in/s0.npy",
        "transform m.safetensors in -o old.safetensors",
        "report in -o old.html",
        "demo -o old.csv",
    ],
)
def test_an_output_that_exists_needs_overwrite_before_any_work(run, refused, monkeypatch, command):
    if "report" in command:
        pytest.importorskip("matplotlib")
    np.save("t.npy", ROWS[::-1])
    for path in ("old.safetensors", "notes.txt", "old.csv", "old.html"):
        Path(path).write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr("gpupca.io.shard.Shard.batches", None)
        assert "--overwrite" in refused(command)
    run(f"{command} --overwrite")


def test_an_empty_file_is_replaced(run):
    Path("r.npy").touch()
    run("reduce in -k 3 -o r.npy")
    assert_scores(np.load("r.npy"), SCORES)


@pytest.mark.parametrize(("output", "file"), [("r.csv", "r.csv"), ("out/", "out/s1.csv")])
@pytest.mark.parametrize("command", ["reduce in -k 3", "transform m.safetensors in"])
def test_a_rerun_keeps_corrections(run, refused, command, output, file):
    command += f" --format csv -o {output}"
    run(command)
    Path(file).write_text(Path(file).read_text().replace("pca0", "corrected"))
    assert "--overwrite" in refused(command)


def test_a_rerun_keeps_the_scores_of_deleted_inputs(run, refused):
    run("reduce in -k 3 -o r.npy")
    run(TRANSFORM)
    Path("in/s2.npy").unlink()
    assert "--overwrite" in refused("reduce in -k 3 -o r.npy")
    assert "--overwrite" in refused("reduce in -k 3 -o out/")
    run(TRANSFORM)
    assert_scores(held(), SCORES)


@pytest.mark.parametrize("output", ["in/r.npy", "in/sub/r.npy", "link.npy", "in/ --format csv"])
def test_scores_may_not_lie_in_an_input_folder(refused, output):
    Path("in/sub").mkdir()
    os.symlink("in/r.npy", "link.npy")
    assert "in the input folder" in refused(f"reduce in -o {output} --overwrite")


def test_a_model_and_a_folder_of_scores_in_the_input_folder_are_not_read(run):
    run("reduce in -o in/out/ --model in/m.safetensors")
    np.testing.assert_array_equal(held("in"), ROWS)
    assert "'m.safetensors', 'out'" in run("transform in/m.safetensors in -o in/out/").out


@pytest.mark.parametrize("name", ["npy", "safetensors", "csv", "parquet"])
def test_a_file_a_shard_in_the_format_asked_even_for_no_rows(run, name):
    np.save("in/s3.npy", ROWS[:0])
    run(f"{TRANSFORM} --format {name}")
    written = gpupca.read(f"out/s3.{name}")
    assert (written.n_rows, written.width) == (0, 3)
    assert_scores(held(), SCORES)


def test_a_rerun_resumes_after_a_bad_shard(run):
    np.save("in/s2.npy", ROWS[160:] * np.nan)
    assert "s2.npy, row 0" in run(TRANSFORM, 1).err
    assert sorted(path.name for path in Path("out").glob("*.npy*")) == ["s0.npy", "s1.npy"]
    np.save("in/s2.npy", ROWS[160:])
    assert "2 files, finished" in run(TRANSFORM).out
    assert_scores(held(), SCORES)
    before = snapshot()
    assert "3 files, finished" in run(TRANSFORM).out
    assert snapshot() == before


def test_the_same_model_appends_even_past_a_line_that_a_crash_cut_short(run):
    run("reduce in -k 3 -o out/ --model n.safetensors")
    shutil.rmtree("in")
    with Path("out/.gpupca-manifest").open("a") as file:
        file.write('\n{"output": "t.n')
    run("transform n.safetensors t.npy -o out/ --device cpu")
    assert_scores(held(), np.r_[SCORES, SCORES[:10]])


@pytest.mark.parametrize(
    "change",
    [
        lambda: np.save("in/s1.npy", ROWS[:80]),
        lambda: Path("out/s2.npy").write_bytes(b"cut"),
        lambda: "--skip-missing",
        lambda: "--format csv",
        lambda: "--dtype float16",
    ],
    ids=["input", "output", "reading", "format", "dtype"],
)
def test_what_has_changed_is_neither_skipped_nor_replaced_unasked(run, refused, change):
    run(TRANSFORM)
    flags = change()
    command = f"{TRANSFORM} {flags if isinstance(flags, str) else ''}"
    assert "--overwrite" in refused(command)
    run(f"{command} --overwrite")
    assert_scores(held(), gpupca.load("m.safetensors").transform(held("in")), 1e-3)


def test_a_second_corpus_with_the_same_names_is_refused(run, refused):
    run(TRANSFORM)
    shutil.copytree("in", "second")
    assert "another input" in refused("transform m.safetensors second -o out/")


@pytest.mark.parametrize(
    "kind", ["PCA", "IncrementalPCA", "Whitening", "ClassicalMDS", "KernelPCA", "LinearAutoencoder"]
)
def test_every_kind_of_model_appends_to_its_own_scores_only(run, refused, kind):
    parameters = {} if kind == "Whitening" else {"n_components": 2}
    for name, rows in [("m", ROWS[:100]), ("n", ROWS[100:200])]:
        getattr(gpupca, kind)(**parameters).fit(rows).save(f"{name}.safetensors")
    run(TRANSFORM)
    assert "no other fit" in refused("transform n.safetensors t.npy -o out/")
    run(APPEND)


@pytest.mark.parametrize("output", ["out/t.npy", "out/sub/"])
def test_nothing_else_writes_scores_into_a_folder_of_them(run, refused, output):
    run(TRANSFORM)
    assert "one model's scores" in refused(f"reduce t.npy -k 3 -o {output} --overwrite")


def test_overwrite_removes_the_other_models_scores_and_nothing_else(run):
    run(TRANSFORM)
    Path("out/notes.md").write_text("mine")
    with Path("out/.gpupca-manifest").open("a") as file:
        file.write("\n" + json.dumps({"output": "../in/s0.npy", "input": ""}))
    run("fit in -k 2 -o out/n.safetensors")
    assert "'out/s0.npy'" in run("transform out/n.safetensors t.npy -o out/ --overwrite").out
    assert {p.name for p in Path("out").glob("[!.]*")} == {"notes.md", "n.safetensors", "t.npy"}
    assert_scores(held(), SCORES[:10, :2])
    assert Path("in/s0.npy").exists()


def test_overwrite_removes_no_input(run, refused):
    run(TRANSFORM)
    assert "overwrite the input" in refused("reduce out/s0.npy -o out/ --format csv --overwrite")


def test_a_folder_with_other_data_and_no_manifest_is_refused(run, refused):
    run(TRANSFORM)
    Path("out/.gpupca-manifest").unlink()
    assert "Name a new folder" in refused(f"{APPEND} --overwrite")
    run("reduce in -k 2 -o out/ --overwrite")
    assert_scores(held(), SCORES[:, :2])


@pytest.mark.parametrize(("other", "status"), [("m", 0), ("n", 1)])
def test_two_runs_that_start_together(run, monkeypatch, other, status):
    run("fit in -k 3 --whiten -o n.safetensors")
    transform = gpupca.PCA.transform

    def overtaken(self, X):
        monkeypatch.setattr(gpupca.PCA, "transform", transform)
        assert main(f"transform {other}.safetensors t.npy -o out/".split()) == 0
        return transform(self, X)

    monkeypatch.setattr(gpupca.PCA, "transform", overtaken)
    run(TRANSFORM, status)
    assert len(held()) == (10 if status else 250)


KILLED = """
import os, pathlib, signal, sys
from gpupca.cli import main
rename = pathlib.Path.replace
def killed(source, target):
    if target.name == "s1.npy":
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, target)
pathlib.Path.replace = killed
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_killed_overwrite_mixes_no_models_and_resumes(run):
    run("reduce in -k 3 --whiten -o out/")
    command = [sys.executable, "-c", KILLED, *TRANSFORM.split(), "--overwrite"]
    assert subprocess.run(command).returncode
    assert_scores(held(), SCORES[:80])
    assert list(Path("out").glob("*.partial"))
    assert "1 file, finished" in run(TRANSFORM).out
    assert not list(Path().rglob("*.partial"))
    assert_scores(held(), SCORES)


@pytest.mark.parametrize("folder", ["in", "out"])
@pytest.mark.parametrize("name", ["r.safetensors", "r.parquet"])
def test_scores_among_data_or_other_scores_are_known_by_their_metadata(run, refused, folder, name):
    run("reduce in -o out/")
    run(f"reduce t.npy -o {name}")
    os.rename(name, f"{folder}/{name}")
    assert "Name the files to read" in refused(f"fit {folder} -o n.safetensors")


@pytest.mark.parametrize("paths", ["old", "old/a.npy old/renamed.npy"])
def test_scores_that_an_earlier_release_left_are_not_read_as_rows(run, paths):
    shutil.copytree(Path(__file__).parent / "earlier", "old")
    os.rename("old/r.npy", "old/renamed.npy")
    assert "scores of the inputs" in run(f"fit {paths} -o n.safetensors").out
    assert gpupca.load("n.safetensors").n_samples_ == 6


@pytest.mark.parametrize("name", ["r.npy", "r.csv", "r.parquet"])
@pytest.mark.parametrize("k", [3, 8])
def test_scores_beside_a_named_input_are_not_read_as_rows(run, name, k):
    run(f"reduce in/s0.npy -k {k} -o in/{name}")
    os.rename("in", "moved")
    assert np.array_equal(held("moved"), ROWS)


def test_files_of_scores_are_read_together_only_if_one_model_wrote_them(run, refused):
    Path("out").mkdir()
    for number, rows in enumerate(np.split(ROWS, [100])):
        np.save("t.npy", rows)
        run(f"transform m.safetensors t.npy -o out/{number}.npy")
    assert_scores(held(), SCORES)
    run("reduce in/s0.npy -k 3 -o out/2.npy")
    assert "another model's scores" in refused("fit out -o n.safetensors")


def test_scores_that_were_moved_over_their_inputs_are_read(run):
    for number in range(3):
        run(f"transform m.safetensors in/s{number}.npy -o in/new.npy")
        os.replace("in/new.npy", f"in/s{number}.npy")
    assert_scores(held("in"), SCORES)


@pytest.mark.parametrize("name", ["r.npy", "r.parquet"])
def test_scores_beside_json_lines_do_not_hide_them(run, name):
    Path("d").mkdir()
    Path("d/a.jsonl").write_text("\n".join(map(json.dumps, ROWS.tolist())))
    run(f"reduce d/a.jsonl -k 3 -o d/{name}")
    assert np.array_equal(held("d"), ROWS)


def test_scores_that_share_an_input_are_refused_but_empty_ones_are_not(run, refused):
    Path("out").mkdir()
    for name, rows in ("a", ROWS[:0]), ("b", ROWS[:0]), ("c", ROWS):
        np.save(f"{name}.npy", rows)
        run(f"transform m.safetensors {name}.npy -o out/{name}.npy")
    assert_scores(held(), SCORES)
    run("transform m.safetensors c.npy t.npy -o out/d.npy")
    assert "a copy" in refused("fit out -o n.safetensors")


def test_two_runs_that_overwrite_together_keep_each_other_s_scores(run, monkeypatch):
    run("reduce in -k 3 --whiten -o out/")
    transform, command = gpupca.PCA.transform, "transform m.safetensors {} -o out/ --overwrite"

    def overtaken(self, X):
        monkeypatch.setattr(gpupca.PCA, "transform", transform)
        assert main(command.format("in/s0.npy").split()) == 0
        return transform(self, X)

    monkeypatch.setattr(gpupca.PCA, "transform", overtaken)
    run(command.format("in/s1.npy"))
    assert_scores(held(), SCORES[:160])


def test_scores_never_replace_the_model_to_align_with(run, refused):
    np.save("a.npy", np.random.default_rng(0).standard_normal((20, 4)))
    run("fit a.npy -k 2 -o old.safetensors")
    command = "reduce a.npy --align old.safetensors -o old.safetensors --overwrite"
    assert "would overwrite the input" in refused(command)
