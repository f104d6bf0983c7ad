import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris

from tests.select.test_recall import brute_force
from tests.support.reference import reference, with_deviations

pytestmark = pytest.mark.filterwarnings("error")

IRIS = load_iris()
SPECIES = IRIS.target_names[IRIS.target]
ROWS = with_deviations(400, [3, 2, 1, 0.5, 0.3, 0.2])


def write_csv(names, values, labels):
    with Path("data.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([*row, label] for row, label in zip(values.tolist(), labels, strict=True))
        csv.writer(file).writerows([names, *rows])
    return "data.csv"


def saved(values, name="data.npy"):
    np.save(name, values)
    return name


def test_iris_as_saved(report):
    path = write_csv([*IRIS.feature_names, "species"], IRIS.data, SPECIES)
    assert "--keep species" in report(path, status=1)
    page = report(path, "--label", "species")
    assert [*page.pictures] == ["Scree", "Scores", "Scores in 3-D", "Biplot", "Loadings"]
    assert {"species", *IRIS.target_names, "PC1 (92.5%)"} <= set(page.pictures["Scores"])
    assert page.findings[0].startswith("2 of 4 components keep 97.8% of the variance.")

    assert page.tables[0][2] == ["2", "97.8%", "8", "4"]
    assert "ecall" not in page.source.partition("</style>")[2]

    fit = reference(IRIS.data)
    scores = fit.scores(IRIS.data, 4)
    inside, outside = (scores[:, :2] ** 2 / fit.variances[:2]).sum(1), (scores[:, 2:] ** 2).sum(1)
    for table, distances in zip(page.tables[2:], [inside, outside], strict=True):
        assert table[1:] == [
            [str(i), SPECIES[i], f"{distances[i]:.4g}", f"{distances[i] / distances.mean():.1f}"]
            for i in np.argsort(-distances)[:8]
        ]
    assert report(path, "--label", "species").source == page.source


def test_names_stay_text_and_nothing_is_loaded(report):
    names = ["<script>alert(1)</script>", r"$\nosuch$", '_a & "b"', "高さ", "<b>kind</b>"]
    labels = np.resize(["<img src=x>", "_$x$", "bell\a"], 150)
    page = report(write_csv(names, IRIS.data * [1e3, 1, 1, 1], labels), "--label", names[-1])
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 5
    assert all(source.startswith("data:image/svg+xml;") for source in sources)
    assert {*names, "<img src=x>", "_$x$"} <= set(page.pictures["Biplot"])
    assert names[0] in page.findings[0]
    assert page.tables[2][0][1] == names[-1]


@pytest.mark.usefixtures("no_pictures")
class TestFindings:
    def test_ordinary_data_has_no_warning(self, report):
        assert 'class="warning"' not in report(saved(ROWS)).source

    def test_a_few_rows_carry_a_component(self, report):
        X = ROWS.copy()
        X[::100] += 100
        squares = reference(X).scores(X, 1)[:, 0] ** 2
        share = squares[::100].sum() / squares.sum()
        page = report(saved(X))
        assert f"1% of the rows carry {share:.0%} of the first component." in page.findings[0]
        assert {row[0] for row in page.tables[2][1:5]} == {"0", "100", "200", "300"}

    def test_units_dominate_until_standardised(self, report):
        path = saved(ROWS * [1, 1, 1000, 1, 1, 1])
        finding = report(path).findings[0]
        assert finding.startswith("One column's units dominate: standardise.")
        assert "column 2" in finding
        assert "dominate" not in report(path, "--standardize").source

    def test_constant_and_dependent_columns(self, report):
        found = " ".join(report(saved(np.c_[ROWS, ROWS[:, 0] / 2.54, np.ones(400)])).findings)
        assert "1 column never changes" in found
        assert "rank 6" in found

    def test_a_tie(self, report):
        angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
        page = report(saved(np.c_[np.cos(angles), np.sin(angles)]), "-k", "1")
        assert page.findings[0].startswith("k = 1 cuts through tied variances.")


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("options", [(), ("--sample", "399")])
def test_an_outlier_is_placed_in_its_own_file(report, monkeypatch, options):
    monkeypatch.setattr("gpupca.io.shard.BATCH_VALUES", 300)
    monkeypatch.setattr("gpupca.report.survey.MOST_POINTS", 50)
    X = ROWS.reshape(2, 20, 10, 6).copy()
    X[1, 13, 4] = 500
    page = report(saved(X[0], "a.npy"), saved(X[1], "b.npy"), *options)
    assert page.tables[2][1][:2] == ["b.npy", "[13, 4]"]


@pytest.mark.usefixtures("no_pictures")
def test_only_the_leading_components_of_wide_data(report, monkeypatch):
    monkeypatch.setattr("gpupca.cli.report._WHOLE_SPECTRUM", 4)
    monkeypatch.setattr("gpupca.cli.report._LEADING", 3)
    page, variances = report(saved(ROWS)), reference(ROWS).variances
    assert page.tables[0][-1][:2] == ["3", f"{variances[:3].sum() / variances.sum():.1%}"]
    assert "99% takes more than 3" in page.findings[0]


def test_images_and_a_measured_label(report):
    path = write_csv([*"abcdef", "age"], ROWS, [*np.linspace(0, 1, 398), "NA", ""])
    page = report(path, "--label", "age", "--image-shape", "2x3")
    assert "original" in page.pictures["Reconstructions"]
    assert len(page.pictures["Eigenimages"]) == 6
    assert "age" in page.pictures["Scores"]
    assert not any("others" in text for text in page.pictures["Scores"])


@pytest.mark.parametrize(
    ("rows", "pictures"),
    [(ROWS[:2], ["Scree", "Loadings"]), (ROWS[:, :1], ["Scree", "Loadings"])],
)
def test_the_smallest_inputs(report, rows, pictures):
    assert [*report(saved(rows)).pictures] == pictures


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.ones((30, 3)), (), "Every row is the same"),
        (ROWS, ("-k", "7"), "more than the 6 components"),
        (ROWS, ("--label", "kind"), "nothing named 'kind'"),
        (ROWS, ("--image-shape", "4x4"), "does not fit the 6 columns"),
        (ROWS * np.nan, (), "null or NaN"),
    ],
)
def test_a_refusal_keeps_the_old_page(report, rows, options, message):
    Path("report.html").write_text("old")
    assert message in report(saved(rows), *options, status=1)
    assert Path("report.html").read_text() == "old"


@pytest.mark.usefixtures("no_pictures")
def test_standardised_recall_is_against_standardised_rows(report):
    X = load_breast_cancer().data
    page = report(saved(X), "--standardize", "-k", "10")
    expected = brute_force(X, [10], standardize=True)[0]
    assert expected == pytest.approx(0.84, abs=0.015)
    assert f"up to {expected:.0%} of the cosine neighbours survive" in " ".join(page.findings)
    assert "by cosine in the standardised input" in page.source
