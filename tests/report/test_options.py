"""What the report shows for embeddings, and under the options of `reduce`."""

import numpy as np
import pytest

import gpupca
from gpupca import PCA, Compressor, select
from gpupca.cli.parser import make_parser
from tests.support.search import clustered, decaying, recall_of

X, QUERIES = decaying(1000, 16), decaying(500, 16, seed=1)


@pytest.fixture
def path(report):
    np.save("data.npy", X)
    return "data.npy"


def test_every_option_of_reduce_is_taken():
    def flags(name):
        parser = make_parser()._subparsers._group_actions[0].choices[name]
        return {flag for action in parser._actions for flag in action.option_strings}

    assert flags("reduce") <= flags("report")


def test_embeddings_get_recall_against_bytes_and_no_biplot(report, path):
    page = report(path, "-k", "4")
    assert "Biplot" not in page.pictures
    dtypes = ["binary", "int2", "int4", "int8", "float16", "float32"]
    assert {"Bytes a row", *dtypes} <= set(page.pictures["Recall against bytes"])
    ways = {}, {"center": False}, {"whiten": True}
    assert page.tables[0][4][2:5] == [
        f"{select.recall_curve(X, [4], **w).values[0]:.3f}" for w in ways
    ]
    heading, *rows = page.tables[2]
    assert heading == ["Bytes a row", *dtypes]
    cells = {row[0]: row[1:] for row in rows}
    for column, (dtype, size) in enumerate(zip(dtypes, (2, 4, 4, 8, 8, 8), strict=True)):
        expected = recall_of(Compressor(dtype=dtype, max_bytes=size).fit(X), QUERIES, X)
        assert float(cells[str(size)][column]) == pytest.approx(expected, abs=0.03)


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    ("names", "options", "has_recall"),
    [
        ([f"e{index}" for index in range(16)], (), True),
        (list("abcdefghijklmnop"), (), False),
        (list("abcdefghijklmnop"), ("--neighbors", "5"), True),
    ],
)
def test_recall_is_left_out_for_measurements_unless_asked_for(report, names, options, has_recall):
    np.savetxt("data.csv", X, delimiter=",", header=",".join(names), comments="")
    assert ("Recall@" in report("data.csv", *options).source) == has_recall


@pytest.mark.usefixtures("no_pictures")
def test_options_of_codes_set_the_cut(report, path):
    page, expected = report(path, "--recall", "0.8", "--model", "m"), Compressor(recall=0.8).fit(X)
    found = " ".join(page.findings)
    assert f"{expected.n_components_} of 16 components keep" in found
    assert f"int8 codes of {expected.bytes_per_row_} bytes" in found
    assert gpupca.load("m").recall_ == expected.recall_


@pytest.mark.usefixtures("no_pictures")
def test_a_recall_that_counts_rescoring_says_so(report, path):
    findings = report(path, "--dtype", "int2", "--rescore", "40").findings
    assert any("cosine neighbours after rescoring 40. They are" in each for each in findings)


@pytest.mark.usefixtures("no_pictures")
def test_recall_is_among_all_the_rows_and_not_the_sample(report, monkeypatch):
    monkeypatch.setattr("gpupca.estimators.sample.MOST_ROWS", 1500)
    rows, queries = clustered(12_000, 16), clustered(400, 16, seed=1)
    np.save("data.npy", rows)
    page = report("data.npy", "-k", "4")
    floats, bits = Compressor(4).fit(rows), Compressor(dtype="binary").fit(rows)
    assert float(page.tables[0][4][3]) == pytest.approx(recall_of(floats, queries, rows), abs=0.03)
    assert float(page.tables[2][1][1]) == pytest.approx(recall_of(bits, queries, rows), abs=0.03)


def test_rotated_and_whitened_scores_are_drawn(report, path):
    page = report(path, "-k", "mle", "--whiten", "--rotate", "varimax", "--model", "m")
    expected = PCA("mle", whiten=True).fit(X).rotate("varimax")
    assert f"RC1 ({expected.explained_variance_ratio_[0]:.1%})" in page.pictures["Scores"]
    assert np.allclose(gpupca.load("m").transform(X), expected.transform(X), atol=1e-3)


def test_cosine_is_advised_only_where_it_was_not_asked_for(report, no_pictures):
    np.save("data.npy", X + 0.3)
    for options, is_advised in ([], True), (["--cosine"], False):
        findings = " ".join(report("data.npy", "-k", "8", *options).findings)
        assert ("reduce with --cosine" in findings) == is_advised
