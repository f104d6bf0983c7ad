import sys
from io import BytesIO

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris

from gpupca import PCA, select
from gpupca.cli import main
from tests.support.reference import reference

plot = pytest.importorskip("gpupca.plot", exc_type=ImportError)
pyplot = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("error")

IRIS, SPECIES = load_iris(return_X_y=True)
IRIS = IRIS.astype("f4")
DIGITS = load_digits().data[:200].astype("f4")


def by_rows(points):
    points = np.asarray(points)
    return points[np.argsort(points @ [1, 0.37])]


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_scree_shows_shares_of_all_the_variance(library):
    variances = reference(IRIS).variances
    shares = variances[:3] / variances.sum()
    ax = plot.scree(PCA(3).fit(library.array(IRIS)), k=2)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares, rtol=1e-4)
    cumulative = ax.figure.axes[1].lines[0].get_ydata()
    np.testing.assert_allclose(cumulative, np.cumsum(shares), rtol=1e-4)
    assert ax.get_title("right") == "k = 2 keeps 97.8%"


def test_scores_are_drawn_in_their_labels_colours(library):
    X, expected = library.array(IRIS), reference(IRIS).scores(IRIS, 2)
    model = PCA().fit(X)
    labels = library.array(SPECIES)
    for ax in plot.scores(model, X, labels=labels), plot.scores(model.transform(X), labels=labels):
        dots = ax.collections[0]
        assert legend_of(ax) == ["0", "1", "2"]
        for species, handle in enumerate(ax.get_legend().legend_handles):
            own = (dots.get_facecolors()[:, :3] == handle.get_color()[:3]).all(axis=1)
            drawn = by_rows(dots.get_offsets()[own])
            np.testing.assert_allclose(drawn, by_rows(expected[species == SPECIES]), atol=1e-4)


def test_loadings_and_biplot_of_standardised_iris(library):
    X = library.array(IRIS)
    model = PCA(standardize=True).fit(X)
    assert plot.loadings(model, 0).patches[0].get_width() == pytest.approx(0.890, abs=1e-3)
    ax, fit = plot.biplot(model, X), reference(IRIS, standardize=True)
    factor = float(ax.get_title("right").split()[-1])
    tips = np.array([text.xy for text in ax.texts if hasattr(text, "xy")])
    expected = fit.components[:2].T * np.sqrt(fit.variances[:2])
    np.testing.assert_allclose(tips / factor, expected, atol=1e-4)


def test_images(library):
    X, fit = library.array(DIGITS), reference(DIGITS)
    model = PCA(10, whiten=True).fit(X)
    second = plot.eigenimages(model, count=3).images[1].get_array()
    component = fit.components[1].reshape(8, 8)
    np.testing.assert_allclose(2 * second - 1, component / np.abs(component).max(), atol=1e-3)
    tiles = plot.reconstructions(model, X, (8, 8), ks=[0, 5], count=2).images
    rebuilt = fit.scores(DIGITS[1], 5) @ fit.components[:5] + fit.mean
    for tile, row in zip(tiles[3:], [fit.mean, rebuilt, DIGITS[1]], strict=True):
        np.testing.assert_allclose(tile.get_array().ravel(), (row / 16).clip(0, 1), atol=1e-3)


def test_recall_compares_three_reductions(library):
    ax = plot.recall(library.array(DIGITS), [4, 16])
    assert legend_of(ax) == ["centred", "uncentred", "whitened"]
    curve = select.recall_curve(DIGITS, [4, 16], center=False)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), curve.values)
    np.testing.assert_array_equal(plot.recall(curve).lines[0].get_ydata(), curve.values)


@pytest.mark.parametrize(
    "draw",
    [
        lambda model, ax: plot.scree(model, log=True, ax=ax),
        lambda model, ax: plot.scores(model, [DIGITS[:90], DIGITS[90:]], ax=ax),
        lambda model, ax: plot.biplot(model, DIGITS, labels=DIGITS[:, 20] / 3, ax=ax),
        lambda model, ax: plot.loadings(model, ax=ax),
        lambda model, ax: plot.eigenimages(model, (4, 16), ax=ax),
        lambda model, ax: plot.reconstructions(model, DIGITS, ax=ax),
        lambda model, ax: plot.recall(DIGITS, [2], ax=ax),
    ],
)
def test_each_draws_on_the_axes_it_is_given(draw):
    figure, ax = pyplot.subplots()
    assert draw(PCA().fit(DIGITS), ax) is ax
    assert ax.has_data()
    assert pyplot.get_fignums() == [figure.number]
    figure.savefig(BytesIO(), format="png", dpi=30)


def test_a_million_points_are_a_density_with_their_outlier_marked():
    labels = np.arange(10**6) % 2
    Z = np.random.default_rng(0).standard_normal((10**6, 3)) + 12 * labels[:, None]
    Z[123] = 40
    ax = plot.scores(Z, labels=labels)
    (image,), (left, right, low, high) = ax.images, ax.images[0].get_extent()
    cells = image.get_array()
    for centre, handle in zip((0, 12), ax.get_legend().legend_handles, strict=True):
        up, across = (centre - low) / (high - low), (centre - left) / (right - left)
        colour = cells[int(up * len(cells)), int(across * len(cells))]
        np.testing.assert_allclose(colour, handle.get_color(), atol=0.03)
    marked = ax.collections[0].get_offsets()
    assert len(marked) < 2000
    assert [40, 40] in marked.tolist()
    solid = plot.scores(Z, components=(0, 1, 2))
    assert solid.name == "3d"
    assert len(solid.collections[0].get_offsets()) < 21_000
    assert solid.get_zlim()[1] >= 40


def test_names_stay_text():
    names = ["_hidden", r"$\nosuch$", "a$b$ <i>", "50% & #1"]
    model = PCA().fit(IRIS)
    options = {"labels": np.resize(names, 150), "names": names, "legend_title": names[1]}
    biplot, bars = plot.biplot(model, IRIS, **options), plot.loadings(model, names=names)
    scale = plot.scores(IRIS, labels=IRIS[:, 0], legend_title=names[1])
    for ax in biplot, bars, scale:
        ax.figure.savefig(BytesIO(), format="png", dpi=30)  # A formula would fail to parse.
    assert sorted(legend_of(biplot)) == sorted(names)
    assert [text.get_text() for text in biplot.texts if text.get_text()] == names
    assert [text.get_text() for text in bars.get_yticklabels()] == names


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["n10", "n2", None, np.nan], ["n2", "n10", "(no label)"]),
        ([2.0, 10.0, np.nan], ["2", "10", "(no label)"]),
        ([True, False], ["False", "True"]),
        ([f"c{i}" for i in [*range(30), *range(20)]], [*(f"c{i}" for i in range(20)), "10 others"]),
    ],
)
def test_legends(labels, expected):
    assert legend_of(plot.scores(IRIS[: len(labels)], labels=labels)) == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: plot.scores(IRIS, SPECIES), TypeError, "labels=y"),
        (lambda model: plot.scores(model), TypeError, "the rows to draw"),
        (lambda model: plot.scores(IRIS, labels=[1]), ValueError, "1 labels for 150 rows"),
        (lambda model: plot.scores(IRIS * np.nan), ValueError, "NaN at row 0"),
        (lambda model: plot.scores(model, IRIS, components=(0, 2)), ValueError, "there are 2"),
        (lambda model: plot.loadings(IRIS), TypeError, "fitted gpupca.PCA"),
        (lambda model: plot.loadings(model, names=["a"]), ValueError, "each of the 4"),
        (lambda model: plot.eigenimages(model, (3, 3)), ValueError, "does not fit the 4"),
        (lambda model: plot.reconstructions(model, IRIS, ks=[3]), ValueError, "model's 2"),
    ],
)
def test_a_refusal_leaves_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call(PCA(2).fit(IRIS))
    assert pyplot.get_fignums() == []


def test_without_matplotlib_the_report_names_the_extra(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name in list(sys.modules):
        if name.startswith(("gpupca.plot", "gpupca.report", "gpupca.cli.report")):
            monkeypatch.delitem(sys.modules, name)
    assert main(["report", "x.npy", "-o", "x.html"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert 'pip install ".[plot]"' in line


def test_numbers_with_a_gap_get_a_colour_bar():
    ax = plot.scores(IRIS, labels=[None, *np.linspace(2, 7, 149)])
    assert ax.get_legend() is None
    assert ax.figure.axes[-1].get_ylim() == (2, 7)
