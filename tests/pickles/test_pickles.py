"""A pickle names only public classes, and keeps everything that an estimator can do."""

import copy
import io
import pickle
import pickletools
import threading

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import gpupca
from gpupca import PCA, IncrementalPCA
from tests.pickles import cases
from tests.pickles.cases import WEIGHTS, WIDE, X
from tests.support.pickles import assert_whole, gpupca_names
from tests.support.reference import assert_contract

pytestmark = pytest.mark.filterwarnings("ignore:The distances are not Euclidean")
CLASSES = {name for name in gpupca.__all__ if isinstance(getattr(gpupca, name), type)}


def by_pickle(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def by_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def by_cloudpickle(value):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(value))


def by_dask(value):
    protocol = pytest.importorskip("distributed.protocol")
    return protocol.deserialize(*protocol.serialize(value))


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        by_pickle,
        lambda m: by_pickle(m, 2),
        by_joblib,
        by_cloudpickle,
        by_dask,
    ],
)
def test_every_kind_of_copy_is_whole(copied):
    expected = cases.results(models := cases.estimators())
    copies = {name: copied(model) for name, model in models.items()}
    assert all(type(copies[name]) is type(model) for name, model in models.items())
    assert_whole(copies, expected, rtol=0)


def test_only_public_classes_are_named():
    models = cases.estimators()
    cases.results(models)  # This fills every cache.
    content = pickle.dumps([make_pipeline(model) for model in models.values()])
    assert gpupca_names(content) == {f"gpupca.{name}" for name in CLASSES}


def test_no_attribute_of_a_fit_is_pickled_beside_its_versioned_content():
    for name, model in cases.estimators().items():
        if name != "subclass":
            assert model.__getstate__().keys() - model.get_params() <= {"_gpupca_fit"}


def test_a_subclass_that_is_pickled_by_value_names_the_public_base():
    class Doubling(PCA):
        def transform(self, X):
            return 2 * super().transform(X)

    content = pytest.importorskip("cloudpickle").dumps(Doubling(2).fit(X))
    texts = [text for _, text, _ in pickletools.genops(content) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("gpupca.")] == []
    assert_array_equal(pickle.loads(content).transform(X), 2 * PCA(2).fit(X).transform(X))


class Locked(PCA):
    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state


def test_a_subclass_may_edit_the_state():
    model = Locked(2).fit(X)
    model.lock = threading.Lock()
    assert_array_equal(by_pickle(model).transform(X), model.transform(X))


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA, gpupca.KernelPCA, gpupca.LinearAutoencoder])
def test_the_library_and_device_are_kept(library, kind):
    model = kind(2).fit(library.array(X.astype(np.float32)))
    again = by_pickle(model)
    name = "eigenvalues_" if kind is gpupca.KernelPCA else "mean_"
    assert library.owns(getattr(again, name))
    assert getattr(again, "device_", None) == getattr(model, "device_", None)


def test_a_memory_mapped_stream_takes_more_rows(tmp_path):
    joblib.dump(IncrementalPCA(2).fit(X[:8]), tmp_path / "model")
    assert_contract(joblib.load(tmp_path / "model", mmap_mode="r").partial_fit(X[8:]), X)


def test_a_wide_stream_stays_small():
    model = IncrementalPCA(2).partial_fit(WIDE, sample_weight=WEIGHTS)
    assert len(pickle.dumps(by_pickle(model))) < 2 * WIDE.nbytes


def test_buffered_rows_of_mixed_dtypes_are_not_rounded():
    first, second = (X[:6] + 1e7).astype(np.float32), X[6:] + 1e7
    again = by_pickle(IncrementalPCA(2).partial_fit(first).partial_fit(second))
    np.testing.assert_allclose(again.var_, np.vstack([first, second]).var(axis=0), rtol=1e-6)


def test_copy_shares_the_model_but_not_the_output_setting():
    model = PCA(2).set_output(transform="default").fit(X)
    assert copy.copy(model).set_output(transform="pandas").model_ is model.model_
    assert isinstance(model.transform(X), np.ndarray)


def test_a_parameter_that_the_pickle_lacks_gets_its_default():
    state = PCA(2).fit(X).__getstate__()
    del state["normalize"]
    (model := PCA.__new__(PCA)).__setstate__(state)
    assert model.get_params() == PCA(2).get_params()


def test_a_newer_pickle_is_refused():
    state = PCA(2).fit(X).__getstate__()
    state["_gpupca_fit"]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade gpupca"):
        PCA().__setstate__(state)
