"""`fit --update` adds each row once, and reads it as the fitted rows were read."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca import PCA, IncrementalPCA
from gpupca.cli.scores import fingerprint
from tests.cli.data import X
from tests.support.reference import assert_contract


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_update_equals_one_fit_and_counts_no_file_twice(run, either_way, dtype):
    rows = (X + 100).astype(dtype)
    np.save("a.npy", rows[:30])
    run("fit a.npy -k 5 --standardize -o m")
    shutil.move("a.npy", "moved.npy")
    np.save("b.npy", rows[30:400])
    assert "from 30 to 400 rows" in run("fit moved.npy b.npy --update m -o m").out
    np.save("c.npy", rows[400:])
    run("fit c.npy --update m -k 7 -o m")
    assert "from 600 to 600 rows" in run("fit b.npy c.npy --update m -o m").out
    model = gpupca.load("m")
    assert (type(model), model.n_components_, model.standardize) == (PCA, 7, True)
    assert_contract(model, rows)


def test_an_update_keeps_names_and_weights(run):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X[:, :3], columns=list("abc")).assign(w=np.arange(600) % 3)
    frame[:300].to_parquet("one.parquet")
    frame[300:][list("wcab")].to_parquet("two.parquet", index=False)
    run("fit one.parquet --mask w -o m")
    run("fit two.parquet --update m -o m")
    assert list(gpupca.load("m").feature_names_in_) == list("abc")
    assert_contract(gpupca.load("m"), X[:, :3], frame.w.to_numpy())


def test_a_file_that_grew_or_was_converted_is_not_added_again(run, refused, shards):
    run("fit old -k 5 -o m")
    np.save("old/200.npy", X[200:])
    np.savetxt("copy.csv", X[:200], delimiter=",")
    for name in "old", "copy.csv":
        assert "count twice" in refused(f"fit {name} --update m -o m")


def test_a_model_without_a_summary_cannot_be_updated(run, refused, shards):
    run("fit old -k 2 -o large")
    run("fit old -k 2 --no-updatable -o small")
    assert Path("small").stat().st_size < Path("large").stat().st_size - 8 * 24 * 24
    run("fit old --sample 100 -o sampled")
    for name in "small", "sampled":
        assert "--updatable" in refused(f"fit new --update {name} -o m")
    assert "--sample" in refused("fit new --update large --sample 9 -o m")
    assert "gives no codes" in refused("fit new --update large --dtype int8 -o m")


def test_a_saved_stream_is_updated_as_a_stream(run, shards):
    IncrementalPCA(4).fit(X[:400]).save("m")
    for _ in range(2):
        run("fit new --update m -o m")
    assert gpupca.load("m").n_samples_seen_ == 600
    assert_contract(gpupca.load("m"), X)


@pytest.mark.parametrize("options", ["-k 5", "-k 0.9 --rotate itq", "--recall 0.8"])
def test_an_update_without_new_files_leaves_the_model_as_it_is(run, shards, options):
    run(f"fit old {options} -o m")
    for aligning in "", "--align m":
        run(f"fit old --update m {aligning} -o same --overwrite")
        assert fingerprint(gpupca.load("same")) == fingerprint(gpupca.load("m"))
    assert "from 400 to 600 rows" in run("fit old new --update same -o new.model").out


def test_an_update_learns_itq_from_all_the_files_that_are_passed(run, shards):
    run("fit old -k 4 -o m")
    for folders, rows in ("old", X[:400]), ("old new", X):
        run(f"fit {folders} --update m --rotate itq -o turned --overwrite")
        expected = PCA(4).fit(rows).rotate("itq", rows).transform(X)
        assert np.allclose(gpupca.load("turned").transform(X), expected, atol=1e-2)


@pytest.mark.parametrize("rows", [slice(0, 9000), slice(5000, 5003)])
def test_a_fitted_file_whose_rows_were_edited_is_refused(run, refused, monkeypatch, rows):
    monkeypatch.setattr("gpupca.io.shard.BATCH_VALUES", 2**20)
    monkeypatch.setattr("gpupca.cli.update._BLOCK", 2**18)
    values = np.random.default_rng(0).standard_normal((60_000, 8))
    np.save("a.npy", values)
    run("fit a.npy -o m")
    values[rows] += 1
    np.save("a.npy", values)
    assert "may have changed" in refused("fit a.npy --update m -o m")


def test_the_model_keeps_its_column_and_its_mask(run, refused):
    mask = np.arange(300) % 3 > 0
    for name, part in ("a", X[:300]), ("b", X[300:]):
        np.savez(name, states=np.where(mask[:, None], part, 100), other=2 * part, mask=mask)
    run("fit a.npz --column states --mask mask -o m")
    assert "--column ['states']" in refused("fit b.npz --column other --update m -o m")
    np.savez("c.npz", states=X)
    assert "the model's own --mask" in refused("fit c.npz --update m -o m")
    run("fit b.npz --update m -o m")
    assert_contract(gpupca.load("m"), X[np.tile(mask, 2)])


@pytest.mark.parametrize("command", ["fit far.npy --update m", "fit old far.npy --align m"])
@pytest.mark.parametrize("dtype", ["int8", "int4", "int2"])
def test_rows_whose_codes_would_clip_are_refused(run, refused, shards, command, dtype):
    run(f"fit old -k 8 --dtype {dtype} --metric euclidean -o m")
    run(f"{command.replace('far.npy', 'new')} -o near")
    np.save("far.npy", 10 * X[400:])
    assert "would clip" in refused(f"{command} -o n")


def test_a_model_of_an_earlier_release_takes_new_files_and_refuses_its_own(run, refused):
    shutil.copytree(Path(__file__).parent / "earlier", "old")
    first, command = np.load("old/a.npy"), "--update old/m.safetensors -o m"
    np.save("b.npy", X[:9, :3].astype(float))
    assert "Pass only files of new rows" in refused(f"fit old b.npy {command}")
    assert "does not record how its files were read" in run(f"fit b.npy {command}").out
    assert_contract(gpupca.load("m"), np.r_[first, X[:9, :3]])


@pytest.mark.parametrize("name", ["b.npz", "b.parquet"])
def test_an_earlier_model_refuses_numbers_that_may_have_been_its_mask(run, refused, name):
    shutil.copytree(Path(__file__).parent / "earlier", "old")
    mask = np.arange(10) % 2
    rows = np.where(mask[:, None], X[:10, :3].astype(float), 99)
    np.savez("b.npz", rows=rows, w=mask, text=["a"] * 10)
    pq.write_table(pa.table({"rows": list(rows), "w": mask, "text": ["a"] * 10}), "b.parquet")
    command = f"fit {name} --update old/m.safetensors -o m"
    assert "also has 'w'" in refused(command)
    run(f"{command} --mask w")
    assert_contract(gpupca.load("m"), np.r_[np.load("old/a.npy"), rows[mask > 0]])
