"""What a compressor's codes are, for every kind of input."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from safetensors import safe_open

import gpupca
from gpupca import Compressor
from gpupca.backends import backend_of
from tests.support.reference import assert_contract
from tests.support.search import decaying, neighbours, neighbours_by_codes, recall, recall_of

X, QUERIES = decaying(400, 24), decaying(100, 24, seed=1)
DTYPES = ["float32", "float16", "int8", "int4", "int2", "binary"]


def rounded(compressor, scores):
    if compressor.dtype_ == "binary":
        return np.packbits(scores > 0, axis=-1)
    if compressor.dtype_ in ("int4", "int2"):
        bits, offset = int(compressor.dtype_[3]), compressor._quantizer.offset.astype(np.float32)
        levels = np.rint((scores - offset) * np.float32(compressor.scale_)) + 2 ** (bits - 1)
        places = np.unpackbits(
            levels.clip(0, 2**bits - 1).astype(np.uint8)[..., None], -1, bits, "little"
        )
        return np.packbits(places.reshape(*scores.shape[:-1], -1), -1, "little")
    if compressor.dtype_ == "int8":
        scores = np.rint(scores * np.float32(compressor.scale_)).clip(-128, 127)
    return scores.astype(compressor.dtype_)


@pytest.mark.parametrize("dtype", DTYPES)
def test_codes_round_the_projection_in_every_library(library, dtype):
    if dtype == "float16" and not library.has_16_bits:
        pytest.skip("The library has no float16.")
    rows = library.array(X[:120].reshape(4, 30, 24))
    compressor = Compressor(11, dtype=dtype).fit(rows)
    codes, scores = compressor.transform(rows), compressor.project(rows)
    assert library.owns(codes)
    assert library.owns(scores)
    codes, expected = library.host(codes), rounded(compressor, library.host(scores))
    assert codes.dtype == expected.dtype
    assert np.array_equal(codes, expected)
    assert codes[0, 0].nbytes == compressor.bytes_per_row_
    assert np.allclose(
        library.host(scores), compressor.pca_.transform(X[:120]).reshape(4, 30, 11), atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4", "int2", "binary"])
def test_every_library_decodes_alike(library, dtype):
    compressor = Compressor(11, dtype=dtype).fit(X)
    codes = compressor.transform(X[:6].reshape(2, 3, 24))
    rows = compressor.inverse_transform(library.array(codes))
    assert library.owns(rows)
    rows = library.host(rows)
    assert (rows.shape, rows.dtype) == ((2, 3, 24), np.float32)
    assert np.allclose(rows, compressor.inverse_transform(codes), atol=1e-6)
    assert np.allclose(np.linalg.norm(rows, axis=-1), 1)


# The least squared error of a uniform quantizer on normal values, over their variance (Max 1960)
ERRORS = {"float16": 0, "int8": 0, "int4": 0.01154, "int2": 0.1188, "binary": 0.3634}


@pytest.mark.parametrize("metric", ["euclidean", "dot"])
@pytest.mark.parametrize("dtype", ERRORS)
def test_decoded_rows_err_as_theory_says(metric, dtype):
    rows = np.random.default_rng(0).normal(size=(4000, 13)) * 7 + 50 * (metric == "euclidean")
    compressor = Compressor(dtype=dtype, metric=metric).fit(rows)
    error = np.mean((compressor.inverse_transform(compressor.transform(rows)) - rows) ** 2) / 49
    assert error == pytest.approx(ERRORS[dtype], rel=0.05, abs=2e-4)


def test_a_caller_s_array_is_worked_on_inside_its_backend_s_scope(monkeypatch):
    """CuPy computes on the current device, which the scope sets to the array's own."""
    xp, depths = pytest.importorskip("array_api_strict"), [0]
    rows, compressor = xp.asarray(X), Compressor(11, dtype="int4").fit(X)

    @contextmanager
    def scope(_):
        depths.append(depths[-1] + 1)
        yield
        depths.pop()

    def checked(function, *arguments, **options):
        assert depths[-1] > 0
        return function(*arguments, **options)

    monkeypatch.setattr(type(backend_of(rows)), "scope", scope)
    monkeypatch.setattr("gpupca.compress.compressor._BLOCK_ENTRIES", 24 * 50)
    for name in "concat", "reshape", "astype", "take":
        monkeypatch.setattr(xp, name, partial(checked, getattr(xp, name)))
    assert compressor.inverse_transform(compressor.fit_transform(rows)).shape == X.shape


def test_what_are_not_codes_is_not_decoded():
    compressor = Compressor(8, dtype="int8").fit(X)
    with pytest.raises(ValueError, match="whole numbers from -128 to 127"):
        compressor.inverse_transform(compressor.project(X))
    packed = Compressor(8, dtype="int4").fit(X)
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        packed.inverse_transform(packed.transform(X).view(np.int8))
    with pytest.raises(ValueError, match="8 features, but Compressor is expecting 4"):
        packed.inverse_transform(compressor.transform(X))
    assert packed.inverse_transform(packed.transform(X[:0])).shape == (0, 24)


def test_one_vector_is_one_row(library):
    compressor = Compressor(11, dtype="int4").fit(X)
    code = compressor.transform(library.array(X[0]))
    assert library.owns(code)
    assert np.array_equal(library.host(code), compressor.transform(X[:1])[0])
    assert np.allclose(compressor.project(X[0].tolist()), compressor.project(X)[0], atol=1e-6)
    assert compressor.inverse_transform(code).shape == (24,)


def test_a_fitted_compressor_prints_what_it_chose():
    compressor = Compressor(max_bytes=8)
    assert str(compressor) == "Compressor(max_bytes=8)"
    assert str(compressor.fit(X)) == (
        "Compressor(max_bytes=8)  # 8 int8 values in 8 bytes a row, searched by euclidean, "
        f"recall@10 {compressor.recall_:.3f}"
    )


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
def test_the_pca_is_exact_for_the_metric(metric):
    weights = np.arange(400) % 3
    rows = X * np.random.default_rng(0).uniform(0.2, 5, (400, 1)).astype(np.float32)
    pca = Compressor(6, metric=metric).fit(rows, sample_weight=weights).pca_
    assert (pca.center, pca.normalize) == (metric == "euclidean", metric == "cosine")
    if metric == "cosine":
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert_contract(pca, rows, weights)


@pytest.mark.parametrize("form", ["generator", "sparse", "dask", "frame"])
def test_every_form_of_the_rows_gives_the_same_codes(form):
    make = {
        "generator": lambda: (X[start : start + 70] for start in range(0, 400, 70)),
        "sparse": lambda: scipy.sparse.csc_array(X),
        "dask": lambda: pytest.importorskip("dask.array").from_array(X, (90, 24)),
        "frame": lambda: pytest.importorskip("pandas").DataFrame(X),
    }[form]
    expected, found = (Compressor(8, dtype="int8").fit(rows) for rows in (X, make()))
    assert found.recall_ == pytest.approx(expected.recall_, abs=0.005)
    codes = found.transform(make())
    codes = np.concatenate(list(codes)) if form == "generator" else np.asarray(codes)
    assert codes.dtype == np.int8
    assert np.abs(codes.astype(int) - expected.transform(X)).max() <= 1


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_long_input_is_encoded_in_spans_and_errors_name_its_own_rows(convert, monkeypatch):
    compressor = Compressor(16, dtype="binary").fit(X)
    whole = compressor.transform(X)
    monkeypatch.setattr("gpupca.compress.compressor._BLOCK_ENTRIES", 24 * 50)
    assert np.array_equal(compressor.transform(convert(X)), whole)
    bad = X.copy()
    bad[333, 5] = np.nan
    for call in compressor.transform, compressor.fit:
        with pytest.raises(ValueError, match="NaN at row 333, column 5"):
            call(convert(bad))
    assert np.array_equal(compressor.transform(X), whole)
    assert compressor.transform(X[:0]).shape == (0, 2)


def test_rows_of_weight_zero_are_ignored_whatever_they_hold():
    padded, mask = np.vstack([X, np.full((9, 24), np.nan, np.float32)]), np.arange(409) < 400
    codes = Compressor(8, dtype="int8").fit_transform(padded, sample_weight=mask)
    expected = Compressor(8, dtype="int8").fit_transform(X)
    assert np.abs(codes[:400].astype(int) - expected).max() <= 1


def test_a_few_huge_rows_do_not_round_the_others_away():
    rows = X.copy()
    rows[7] *= 200
    assert (
        recall_of(Compressor(24, dtype="int8", metric="euclidean").fit(rows), QUERIES, rows) > 0.9
    )


def test_a_large_shared_mean_does_not_fix_the_bits():
    compressor = Compressor(24, dtype="binary").fit(X + 3)
    ones = np.unpackbits(compressor.transform(X + 3), axis=1).mean(axis=0)
    assert np.sum(np.abs(ones - 0.5) > 0.2) == 1


def test_scores_that_float16_cannot_hold_are_refused_and_never_chosen():
    with pytest.raises(ValueError, match="too large for float16"):
        Compressor(4, dtype="float16", metric="dot").fit_transform(X * 1e6)
    assert Compressor(recall=1, metric="dot").fit(X * 1e6).dtype_ == "float32"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_saved_compressor_gives_the_same_codes(dtype, tmp_path):
    compressor = Compressor(9, dtype=dtype, rescore=20).fit(X)
    compressor.save(tmp_path / "m")
    loaded = gpupca.load(tmp_path / "m")
    rows = np.vstack([QUERIES, 0 * X[:1]])
    assert np.array_equal(loaded.transform(rows), compressor.transform(rows))
    assert repr(loaded) == repr(compressor)
    assert (loaded.recall_, loaded.get_params()) == (compressor.recall_, compressor.get_params())
    with safe_open(tmp_path / "m", "numpy") as file:
        assert file.metadata()["version"] == "3"


@pytest.mark.parametrize("dtype", ["int8", "int4", "binary"])
def test_an_aligned_refit_shares_the_old_index(dtype):
    old = Compressor(16, dtype=dtype).fit(X[:300])
    aligned = Compressor(16, dtype=dtype).fit(X).align(old)
    assert aligned.scale_ == old.scale_
    assert aligned.recall_ is None
    assert np.abs(aligned.project(QUERIES) - old.project(QUERIES)).mean() < 0.01
    same = recall(neighbours_by_codes(aligned, QUERIES, X), neighbours_by_codes(old, QUERIES, X))
    assert same > 0.8
    with pytest.raises(ValueError, match="reference's dtype and metric"):
        Compressor(16).fit(X).align(old)


def test_few_rows_are_fitted_but_not_measured():
    compressor = Compressor(dtype="int8").fit(X[:8])
    assert (compressor.n_components_, compressor.recall_) == (8, None)
    with pytest.raises(ValueError, match="too few to measure"):
        Compressor(recall=0.9).fit(X[:8])
    wide = Compressor().fit(X[:20])
    assert (wide.n_components_, wide.recall_) == (20, None)
    assert np.array_equal(
        neighbours(wide.transform(X[:20]), wide.transform(X[:20])), neighbours(X[:20], X[:20])
    )


def test_an_aligned_refit_keeps_the_old_origin_when_the_mean_moves():
    old = Compressor(24, metric="euclidean").fit(X)
    aligned = Compressor(24, metric="euclidean").fit(np.vstack([X, X[:200] + 1])).align(old)
    assert np.allclose(aligned.transform(QUERIES), old.transform(QUERIES), atol=1e-4)


def test_scores_too_small_to_scale_are_refused():
    with pytest.raises(ValueError, match="too small to scale to int8"):
        Compressor(4, dtype="int8", metric="dot").fit_transform(X * np.float32(1e-38))
