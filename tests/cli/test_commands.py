import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpupca
from gpupca.cli.commands import SAMPLE
from tests.cli.data import ROWS, assert_scores, expected_scores, write_shards


@pytest.mark.usefixtures("either_way")
def test_reduce_writes_exact_scores_and_a_summary(run):
    write_shards(count=12)
    out = run("reduce in -k 3 -o r.npy --model m.safetensors").out
    assert np.load("r.npy").dtype == np.float32
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 3))
    share = expected_scores(ROWS, 3).var(axis=0).sum() / ROWS.var(axis=0, dtype=float).sum()
    for line in ("240 x 8", "240 x 3", f"{share:.2%}", r"solver +\w", r"device +\w", r"time +\d"):
        assert re.search(line, out)
    np.save("query.npy", ROWS[:1])
    run("transform m.safetensors query.npy -o q.npy")
    assert_scores(np.load("q.npy"), expected_scores(ROWS, 3)[:1])


@pytest.mark.usefixtures("either_way")
def test_fit_then_transform_of_shards_of_two_dtypes(run):
    write_shards()
    np.save("in/s1.npy", ROWS[80:160].astype(float))
    run("fit in -k 3 -o m.safetensors")
    run("transform m.safetensors in -o r.npy")
    assert np.load("r.npy").dtype == np.float64
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 3), 1e-9)


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        ("-k 0.9 --whiten --ddof 0", {"n_components": 0.9, "whiten": True, "ddof": 0}),
        ("-k mle --standardize", {"n_components": "mle", "standardize": True}),
        ("--no-center --svd-solver full", {"center": False, "svd_solver": "full"}),
        ("-k 1 --normalize --tol 0.01", {"n_components": 1, "normalize": True, "tol": 0.01}),
        ("-k 2 --iterated-power 3", {"iterated_power": 3}),
    ],
)
def test_options_reach_the_model(run, flags, parameters):
    write_shards()
    run(f"fit in {flags} -o m.safetensors")
    assert gpupca.load("m.safetensors").get_params().items() >= parameters.items()


def test_cosine_is_suggested_for_unit_rows_and_is_uncentred_and_normalised(run):
    write_shards()
    assert "--cosine" not in run("reduce in -k 3 -o a.npy").out
    unit = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)
    write_shards(unit)
    assert "--cosine" in run("reduce in -k 3 -o b.npy").out
    assert "--cosine" not in run("reduce in -k 3 -o r.npy --cosine").out
    expected = expected_scores(unit, 3, center=False)
    assert_scores(np.load("r.npy"), expected / np.linalg.norm(expected, axis=1, keepdims=True))


@pytest.mark.usefixtures("either_way")
def test_a_sample_is_fitted_and_every_row_is_written(run):
    write_shards()
    assert "sample of 50" in run("reduce in -k 2 --sample 50 -o r.npy --model m.safetensors").out
    assert gpupca.load("m.safetensors").n_samples_ == 50
    assert np.load("r.npy").shape == (240, 2)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-4), ("float16", 1e-3), ("bfloat16", 4e-3)]
)
def test_output_dtypes_in_safetensors(run, dtype, tolerance):
    write_shards()
    run(f"reduce in -k 3 -o r.safetensors --dtype {dtype}")
    scores = load_file("r.safetensors")["scores"]
    assert scores.dtype.name == dtype
    assert_scores(scores, expected_scores(ROWS, 3), tolerance)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_input(run, dtype):
    np.save("a.npy", ROWS.astype(dtype).view(np.uint16))
    run(f"reduce a.npy -k 3 -o r.npy --input-dtype {dtype}")
    assert np.load("r.npy").dtype == np.float32
    assert_scores(np.load("r.npy"), expected_scores(ROWS.astype(dtype), 3))


def test_wide_input_takes_the_gram_solver(run):
    wide = np.random.default_rng(0).standard_normal((20, 3000)).astype("f4")
    write_shards(wide, 2)
    assert re.search("solver +gram", run("reduce in -k 3 -o r.npy").out)
    assert_scores(np.load("r.npy"), expected_scores(wide, 3), 1e-3)


def test_leading_axes_are_kept(run):
    np.save("a.npy", ROWS.reshape(20, 12, 8))
    run("reduce a.npy -k 3 -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 3).reshape(20, 12, 3))


def test_the_demo_reduces_real_embeddings_and_leaves_nothing(run):
    assert SAMPLE.stat().st_size < 1_000_000
    rows = np.load(SAMPLE).astype(float)
    variances = np.linalg.eigvalsh(np.cov(rows.T))
    assert f"{variances[-128:].sum() / variances.sum():.2%}" in run("demo").out
    assert not list(Path().iterdir())
    run("demo -k 4 -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(rows, 4))


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    write_shards()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setattr("gpupca.io.dataset._BAR_DELAY", 0)
        run("reduce in -k 2 -o r.npy")
    assert re.search(r"writing 1/1: .*/240", terminal.getvalue())


@pytest.mark.parametrize("command", [[], ["reduce"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "gpupca", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: gpupca")
    assert "gpupca.cli" in result.stderr
    assert not re.search("numpy|sklearn|scipy|torch|pyarrow", result.stderr)


def test_a_warning_is_one_plain_line(run):
    np.save("a.npy", np.r_[np.eye(4), -np.eye(4)])
    message = run("reduce a.npy -k 2 -o r.npy", warnings=1).err
    assert message.startswith("gpupca: warning: k=2 cuts through tied variances")


def test_a_model_fitted_on_a_frame_with_pandas_default_labels(run):
    frame = pytest.importorskip("pandas").DataFrame(ROWS)
    gpupca.PCA(3).set_output(transform="pandas").fit(frame).save("m.safetensors")
    frame.iloc[:, ::-1].to_csv("reversed.csv")
    run("transform m.safetensors reversed.csv --header -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 3))


def test_ids_stored_as_bytes_are_written_as_text(run):
    np.savez("a.npz", x=ROWS, id=np.array([b"doc", b"=1"] * 120))
    run("reduce a.npz -k 1 --keep id -o r.csv")
    lines = Path("r.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines[:3]] == ["id", "doc", "'=1"]
