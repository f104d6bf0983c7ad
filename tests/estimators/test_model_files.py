"""Saved models: whole, resumable, and refused when damaged."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from scipy.linalg import fractional_matrix_power
from sklearn import decomposition, manifold
from sklearn.exceptions import NotFittedError

import gpupca
from gpupca import PCA, IncrementalPCA
from gpupca.io import model_file
from tests.support.reference import assert_contract, reference, with_deviations

X = (with_deviations(3000, np.linspace(3, 1, 6)) + 1e5).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
@pytest.mark.parametrize("count", [0, np.int64(3), 0.9])
def test_a_round_trip(library, path, kind, count):
    pca = kind(count, whiten=True, standardize=True, ddof=0).fit(library.array(X))
    pca.save(path)
    loaded = gpupca.load(path)
    assert type(loaded) is kind
    assert loaded.get_params() == pca.get_params()
    assert type(loaded.components_) is np.ndarray
    assert_allclose(loaded.transform(X), pca.transform(X), atol=1e-6)
    assert_allclose(loaded.score_samples(X), pca.score_samples(X), rtol=1e-6)


def test_names_labels_and_the_output_setting_are_kept(path):
    frame = pd.DataFrame(X, columns=['a"', "é", "c", "d", "e", "f"])
    PCA(2).set_output(transform="pandas").fit(frame).save(path)
    assert list(gpupca.load(path).feature_names_in_) == list(frame.columns)
    assert isinstance(gpupca.load(path).transform(frame), pd.DataFrame)
    PCA(2).fit(pd.DataFrame(X)).save(path)
    with pytest.raises(ValueError, match="same order"):
        gpupca.load(path).transform(pd.DataFrame(X).iloc[:, ::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cut", [1, 1500])
def test_a_stream_resumes(library, path, dtype, cut):
    data = X.astype(dtype)
    IncrementalPCA(3).partial_fit(library.array(data[:cut])).save(path)
    resumed = gpupca.load(path).partial_fit(library.array(data[cut:]))
    assert_contract(resumed, data, host=library.host)


def test_it_loads_without_torch_or_cupy(library, path):
    if library.name not in ("torch", "gpu-torch", "gpu-cupy"):
        pytest.skip("needs neither library anyway")
    pca = PCA(2, device="cuda" if "gpu" in library.name else None).fit(library.array(X))
    pca.save(path)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(pca))
    code = f"""
import importlib.machinery as m, pickle, sys
find = m.PathFinder.find_spec
m.PathFinder.find_spec = lambda name, *a: None if name in ("torch", "cupy") else find(name, *a)
import gpupca
for model in gpupca.load(sys.argv[1]), pickle.load(open(sys.argv[2], "rb")):
    print(model.transform([{X[0].tolist()}])[0, 0] + 0 * model.components_[0, 0])
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code, path, path.with_suffix(".pickle")]
    )
    assert_allclose(list(map(float, printed.split())), [pca.transform(X[:1])[0, 0]] * 2, atol=1e-5)


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-20] + bytes([content[-20] ^ 1]) + content[-19:])


def with_metadata(path, **changes):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path.with_suffix(".new"), {**metadata, **changes})
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps(PCA())), "not a gpupca model"),
        (flip_last_bit, "checksum"),
        (lambda path: save_file({"weight": X}, path), "not a gpupca model"),
        (lambda path: with_metadata(path, version="3"), "version 3.*Upgrade"),
        (lambda path: model_file.write(path, {"class": "Popen", "columns": {}}, {}), "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(path, damage, message):
    PCA(2).fit(X).save(path)
    damage(path)
    with pytest.raises(ValueError, match=message):
        gpupca.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    PCA(2).fit(X).save(path)
    before = path.read_bytes()

    def full_disk(arrays, temporary, metadata):
        temporary.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(model_file, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        PCA(3).fit(X).save(path)
    with pytest.raises(NotFittedError):
        PCA().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_names_have_room_in_proportion_to_the_width(path, monkeypatch):
    monkeypatch.setattr("gpupca.io.model_file._BASE_BYTES", 0)
    names = [f'{index} [[{{, \\" {"n" * 200}\\' for index in range(2000)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 2000)), columns=names)
    PCA(1).fit(frame).save(path)
    assert list(gpupca.load(path).feature_names_in_) == names


def test_save_refuses_what_load_would(path, monkeypatch):
    monkeypatch.setattr("gpupca.io.model_file._BASE_BYTES", 1000)
    with pytest.raises(ValueError, match=r"model\.safetensors has .* over the limit"):
        PCA(1).fit(pd.DataFrame(X).add_prefix("n" * 2000)).save(path)
    assert list(path.parent.iterdir()) == []


def test_a_model_that_holds_big_endian_rows_loads(path):
    rows = TestVersion1.ROWS
    gpupca.KernelPCA(2, kernel="rbf", gamma=0.05).fit(rows.astype(">i4")).save(path)
    expected = decomposition.KernelPCA(2, kernel="rbf", gamma=0.05).fit_transform(rows)
    assert_allclose(np.abs(gpupca.load(path).transform(rows)), np.abs(expected))


class TestVersion1:
    """Files that the first release wrote, from `ROWS`. Never write them again."""

    FOLDER = Path(__file__).parent / "version1"
    ROWS = np.array([[2, 3, 1], [3, 4, 0], [4, 5, 2], [5, 6, 1], [6, 5, 7], [9, 1, 4]], np.float64)

    def test_a_file_without_a_record_of_its_fit(self):
        pca = gpupca.load(Path(__file__).parent / "version1/pca.safetensors")
        assert (pca.attempts_, pca.arithmetic_, pca.n_passes_) == ((), None, 0)
        assert pca.explain() == "How this was fitted is not recorded."

    def test_pca(self):
        pca = gpupca.load(self.FOLDER / "pca.safetensors")
        assert (pca.whiten, pca.standardize, pca.n_components) == (True, True, 2)
        assert_array_equal(pca.feature_names_in_, list("abc"))
        expected = reference(self.ROWS, standardize=True)
        scores = pca.transform(pd.DataFrame(self.ROWS, columns=list("abc")))
        assert_allclose(scores, expected.scores(self.ROWS, 2) / np.sqrt(expected.variances[:2]))
        assert pca.noise_variance_ == pytest.approx(expected.variances[2])

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_a_stream_of_the_first_four_rows(self, dtype):
        rows = self.ROWS.astype(dtype)
        pca = gpupca.load(self.FOLDER / f"stream-{dtype}.safetensors")
        assert_contract(pca.partial_fit(rows[4:]), rows)

    def test_a_scale_that_a_fit_would_no_longer_choose(self, tmp_path):
        years = np.column_stack([2019 + np.arange(12) % 3, np.arange(12) ** 2 % 7])
        centred = (years - years.mean(axis=0)) / [2020, years[:, 1].std(ddof=1)]
        gpupca.load(self.FOLDER / "years.safetensors").save(tmp_path / "again")
        for path in (self.FOLDER / "years.safetensors", tmp_path / "again"):
            assert_allclose(
                gpupca.load(path).transform(years), reference(centred).scores(centred, 2), atol=1e-7
            )
        gpupca.PCA(standardize=True).fit(years.astype(np.float16)).save(tmp_path / "new")
        for name, version in [("again", "1"), ("new", "2")]:
            with safe_open(tmp_path / name, "numpy") as file:
                assert file.metadata()["version"] == version

    def test_whitening(self):
        white = gpupca.load(self.FOLDER / "whitening.safetensors").transform(self.ROWS)
        root = fractional_matrix_power(np.cov(self.ROWS.T), -0.5)
        assert_allclose(white, (self.ROWS - self.ROWS.mean(axis=0)) @ root)

    def test_mds(self):
        pytest.importorskip("sklearn", "1.8")  # The reference is new in that release.
        mds = gpupca.load(self.FOLDER / "mds.safetensors")
        expected = manifold.ClassicalMDS(2, metric="manhattan").fit_transform(self.ROWS)
        assert_allclose(np.abs(mds.transform(self.ROWS)), np.abs(expected))

    def test_kernel_pca(self):
        loaded = gpupca.load(self.FOLDER / "kernel.safetensors")
        peer = decomposition.KernelPCA(2, kernel="rbf", gamma=0.05, fit_inverse_transform=True)
        expected = peer.inverse_transform(peer.fit_transform(self.ROWS))
        assert_allclose(loaded.inverse_transform(loaded.transform(self.ROWS)), expected)

    def test_autoencoder(self):
        loaded = gpupca.load(self.FOLDER / "autoencoder.safetensors")
        assert_allclose(
            loaded.transform(self.ROWS), reference(self.ROWS).scores(self.ROWS, 2), atol=1e-4
        )
