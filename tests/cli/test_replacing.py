"""An output replaces only its own kind, and is not read back as data."""

import json
import os
import shutil
from glob import glob
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpupca
from gpupca.io.record import RECORD_NAME, content_digest
from tests.cli.data import ROWS, assert_scores, expected_scores, write_shards
from tests.io.files import save_parquet

FORMATS = ["npy", "safetensors", "csv", "parquet"]


@pytest.fixture(autouse=True)
def fitted(run):
    write_shards()
    run("fit in -k 3 -o m.safetensors")


@pytest.fixture(params=FORMATS)
def name(request):
    if request.param == "parquet":
        pytest.importorskip("pyarrow")
    return f"r.{request.param}"


def values(path):
    return np.concatenate(list(gpupca.read(path)))


@pytest.mark.parametrize(
    "command",
    [
        "fit in -o p0.safetensors",
        "fit in -o notes.txt",
        "reduce in -o r.npy --model p0.safetensors",
        "reduce in -k 3 -o p0.safetensors",
        "reduce in -k 3 -o m.safetensors",
        "reduce in/s1.npy in/s2.npy -o in/s0.npy",
        "reduce in/s1.npy -k 3 -o in/s0.npy",
        "reduce in -o table.csv",
        "transform m.safetensors in -o p0.safetensors",
        "report in -o index.html",
        "demo -o in/s0.npy",
    ],
)
def test_another_kind_of_file_is_not_replaced_and_nothing_is_fitted(
    run, refused, monkeypatch, command
):
    if "report" in command:
        pytest.importorskip("matplotlib")
    save_file({"x": ROWS}, "p0.safetensors")
    for path in ("notes.txt", "table.csv", "index.html"):
        Path(path).write_text("<!doctype html>\n<title>Mine</title>")
    with monkeypatch.context() as patch:
        patch.setattr(gpupca.PCA, "fit", None)
        assert "--overwrite" in refused(command)
    run(f"{command} --overwrite")


def test_data_of_the_very_shape_of_the_scores_is_not_replaced(refused):
    assert "in/s0.npy exists" in refused("reduce in/s1.npy -o in/s0.npy")


def test_a_model_does_not_replace_scores(run, refused):
    run("reduce in -o r.safetensors")
    assert "is not a gpupca model" in refused("fit in -o r.safetensors")


@pytest.mark.parametrize("path", ["m.safetensors", "model.bin"])
def test_a_model_replaces_a_model(run, path):
    for k in (1, 2):
        run(f"fit in -k {k} -o {path}")
    assert gpupca.load(path).n_components_ == 2


def test_a_report_replaces_a_report(run):
    pytest.importorskip("matplotlib")
    for shard in ("s0", "s1"):
        run(f"report in/{shard}.npy -o r.html")
    assert "PCA of s1.npy" in Path("r.html").read_text("utf-8")


def test_an_empty_file_is_replaced(run):
    Path("r.npy").touch()
    Path("n.safetensors").touch()
    run("reduce in -k 3 -o r.npy --model n.safetensors")
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 3))


def test_scores_replace_those_of_the_same_inputs_only(run, refused, name):
    run(f"reduce in -k 3 --whiten -o {name}")
    Path("in/s2.npy").rename("other.npy")
    run(f"reduce in -k 2 -o {name}")
    assert_scores(values(name), expected_scores(ROWS[:160], 2))
    assert "s0.npy" in refused(f"reduce other.npy -k 2 -o {name}")
    run(f"reduce other.npy -k 2 -o {name} --overwrite")
    assert_scores(values(name), expected_scores(ROWS[160:], 2))


@pytest.mark.parametrize("source", ["d.npz", "d.parquet"])
def test_scores_of_one_array_do_not_replace_those_of_another(run, refused, source):
    np.savez("d.npz", train=ROWS[:120], test=ROWS[120:])
    if source == "d.parquet":
        save_parquet(source, train=list(ROWS[:120]), test=list(ROWS[120:]))
    command = f"transform m.safetensors {source} -o out/ --column"
    run(f"{command} train")
    assert "(train)" in refused(f"{command} test")
    run(f"{command} train --dtype float16")
    run(f"transform m.safetensors {source} -o out/test.npy --column test --dtype float16")
    assert len(values("out")) == len(ROWS)


def test_a_record_that_names_no_arrays_still_allows_a_rerun(run):
    np.savez("d.npz", train=ROWS)
    run("reduce d.npz -k 3 -o r.npy")
    fields = json.loads(Path(RECORD_NAME).read_text())
    del fields["arrays"]
    Path(RECORD_NAME).write_text(json.dumps(fields) + "\n")
    run("reduce d.npz -k 2 -o r.npy")


@pytest.mark.parametrize("shared", [ROWS[:0], ROWS[:9]], ids=["empty", "filled"])
def test_one_file_in_common_does_not_make_two_corpora_one(run, refused, shared):
    Path("other").mkdir()
    np.save("other/s0.npy", ROWS[::-1])
    for folder in ("in", "other"):
        np.save(f"{folder}/shared.npy", shared)
    run("reduce in -o r.npy")
    assert "holds the scores of" in refused("reduce other -o r.npy")
    os.rename("in", "moved")
    assert "holds the scores of" in refused("reduce other -o r.npy")
    run("reduce moved -k 2 -o r.npy")


def test_scores_may_gain_an_input_but_not_lose_one_that_still_exists(run, refused):
    run("reduce in/s0.npy -o r.npy")
    run("reduce in/s0.npy in/s1.npy -o r.npy")
    message = refused("reduce in/s0.npy -o r.npy")
    assert "s1.npy" in message
    assert "s0.npy" not in message


def test_a_file_with_the_digest_of_an_input_that_still_exists_is_another_file(run, refused):
    rows = np.tile(ROWS, (420, 1))
    np.save("a.npy", rows)
    rows[1000:5000] += 1
    np.save("b.npy", rows)
    assert content_digest(Path("a.npy")) == content_digest(Path("b.npy"))
    run("transform m.safetensors a.npy -o r.npy")
    assert "a.npy" in refused("transform m.safetensors b.npy -o r.npy")


@pytest.mark.parametrize("rows", [ROWS[:, :3], ROWS[:5]])
def test_data_saved_over_scores_is_not_replaced(run, refused, rows):
    run("reduce in -k 3 -o r.npy")
    np.save("r.npy", rows)
    assert "r.npy exists" in refused("reduce in -k 3 -o r.npy")


@pytest.mark.parametrize("flags", ["", "--dtype float16"])
def test_scores_with_no_record_are_known_by_their_numbers(run, refused, name, flags):
    run(f"reduce in -k 3 -o {name} {flags}")
    Path(RECORD_NAME).unlink()
    assert f"{name} exists" in refused(f"reduce in -k 3 --whiten -o {name} {flags}")
    run(f"reduce in -k 3 -o {name} {flags}")


def test_a_table_of_scores_that_has_gained_a_column_is_not_replaced(run, refused):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": range(240), "emb": list(ROWS)}), "a.parquet")
    command = "reduce a.parquet -k 3 --keep id -o r.parquet"
    run(command)
    Path(RECORD_NAME).unlink()
    run(command)
    pq.write_table(pq.read_table("r.parquet").append_column("label", [["x"] * 240]), "r.parquet")
    assert "r.parquet exists" in refused(command)


def test_single_files_of_several_models_share_a_folder(run):
    for k in (1, 2):
        run(f"reduce in -k {k} -o r{k}.npy")
        assert_scores(np.load(f"r{k}.npy"), expected_scores(ROWS, k))


def test_scores_in_the_input_folder_are_not_read_as_rows(run, name):
    for _ in range(2):
        run(f"reduce in -o in/{name} --model in/m.safetensors")
    shards = [path for path in sorted(glob("in/*")) if "m." not in path]
    for inputs in ("in", " ".join(shards)):
        assert "scores of the inputs" in run(f"reduce {inputs} -k 3 -o r.npy").out
        assert_scores(np.load("r.npy"), expected_scores(ROWS, 3))
    np.testing.assert_array_equal(values("in"), ROWS)
    assert values(f"in/{name}").shape == ROWS.shape


@pytest.mark.parametrize(
    "change",
    [
        lambda: shutil.copytree("in", "data", copy_function=shutil.copy),
        lambda: (os.rename("in/r.npy", "in/kept.npy"), os.rename("in", "data")),
    ],
    ids=["copied", "renamed"],
)
def test_scores_in_the_input_folder_are_known_after_a_move(run, change):
    run("reduce in -o in/r.npy")
    change()
    np.testing.assert_array_equal(values("data"), ROWS)


def test_scores_written_through_a_link_into_the_input_folder(run):
    os.symlink("in/r.npy", "link.npy")
    run("reduce in -o link.npy")
    np.testing.assert_array_equal(values("in"), ROWS)


def test_shards_of_scores_in_the_input_folder(run):
    for _ in range(2):
        run("reduce in -o in/ --format csv")
    np.testing.assert_array_equal(values("in"), ROWS)


def test_scores_of_other_rows_among_data_are_ambiguous(run, refused):
    np.save("other.npy", ROWS[:50])
    run("reduce other.npy -o in/r.npy")
    assert "'r.npy' beside other data" in refused("reduce in -o r.npy")


def test_scores_among_data_are_known_by_their_metadata(run, refused):
    run("reduce in -o r.safetensors")
    os.rename("r.safetensors", "in/r.safetensors")
    assert "'r.safetensors' beside other data" in refused("reduce in -o r.npy")


def test_a_folder_of_scores_is_read_unless_it_holds_rows_twice(run, refused):
    run("reduce in -k 3 -o out/")
    run("reduce out -k 2 -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(expected_scores(ROWS, 3), 2))
    run("reduce in -k 3 -o out/ --format csv")
    assert "count twice" in refused("reduce out -k 2 -o r.npy")


def test_a_shard_of_scores_whose_input_has_left_is_not_read_among_data(run, refused):
    run("reduce in -o in/ --format safetensors")
    os.rename("in/s2.npy", "s2.npy")
    assert "'s2.safetensors' beside other data" in refused("fit in -o n.safetensors")


def test_a_folder_of_single_files_is_read_only_if_one_model_wrote_them(run, refused, name):
    Path("out").mkdir()
    for shard in ("s0", "s1"):
        run(f"reduce in/{shard}.npy -k 3 -o out/{shard}{name}")
    assert "different models" in refused("fit out -o n.safetensors")
    for shard in ("s0", "s1"):
        run(f"transform m.safetensors in/{shard}.npy -o out/{shard}{name}")
    assert_scores(values("out"), expected_scores(ROWS, 3)[:160])


def test_a_shard_that_another_model_wrote_elsewhere_is_known_by_its_metadata(run, refused):
    run("reduce in/s0.npy in/s1.npy -k 3 -o out/")
    run("reduce in/s2.npy -k 3 -o s2.safetensors")
    os.rename("s2.safetensors", "out/s2.safetensors")
    assert "different models" in refused("fit out -o n.safetensors")


def test_overlapping_paths_give_each_shard_one_output(run):
    run("reduce in in/s1.npy ./in/../in/s0.npy -k 3 -o out/")
    assert_scores(values("out"), expected_scores(ROWS, 3))
