"""A model of the wrong class is named with its module, since many libraries have a PCA."""

import numpy as np
import pytest
from sklearn import decomposition, preprocessing

from gpupca import PCA, Compressor, export, select

plot = pytest.importorskip("gpupca.plot", exc_type=ImportError)

X = np.random.default_rng(0).normal(size=(20, 4))
THEIRS = decomposition.PCA(2).fit(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.biplot(THEIRS, X), r"a sklearn\.decomposition.*\.PCA"),
        (lambda: plot.loadings(THEIRS), r"a sklearn\.decomposition.*\.PCA"),
        (lambda: plot.eigenimages(THEIRS), r"a sklearn\.decomposition.*\.PCA"),
        (lambda: plot.scores(THEIRS), r"a sklearn\.decomposition.*\.PCA alone"),
        (lambda: plot.loadings(PCA), r"the class gpupca.*\.PCA"),
        (lambda: export.to_affine(PCA), r"the class gpupca.*\.PCA"),
        (lambda: plot.scree(preprocessing.StandardScaler().fit(X)), r"a sklearn\..*Scaler"),
        (lambda: select.by_gap(np.random.default_rng(0)), r"a numpy\.random.*Generator"),
    ],
)
def test_the_class_is_named_with_its_module(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_codes_are_not_drawn_as_scores():
    with pytest.raises(TypeError, match="Pass its pca_"):
        plot.scores(Compressor(dtype="int8").fit(X), X)
