"""Estimators and layers in each state that a pickle must keep. It runs under every release."""

import copy
import pickle
import tempfile
from importlib.util import find_spec

import joblib
import numpy as np
import scipy.sparse
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import gpupca

X = np.sin(np.arange(1.0, 49).reshape(12, 4) ** 2) * [4, 3, 2, 1] + 5
WIDE = np.sin(np.arange(1.0, 601).reshape(6, 100) ** 2).astype(np.float32)
WEIGHTS = np.array([1, 2, 0, 1, 3, 1])


class Tagged(gpupca.PCA):
    def __init__(self, n_components=None, tag=""):
        super().__init__(n_components)
        self.tag = tag


def laplacian(a, b, scale):
    return np.exp(-scale * np.abs(a - b).sum())


def chebyshev(a, b, scale):
    return scale * np.abs(a - b).max()


def through_a_file(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model")
        return gpupca.load(f"{folder}/model")


def estimators():
    """Return the estimators by name. Streams and the autoencoder have seen only `X[:8]`."""
    tagged = Tagged(2, "red").fit(X)
    tagged.note, tagged._private_note = [1, 2], "kept"
    kernel = {"kernel": laplacian, "kernel_params": {"scale": 0.1}, "fit_inverse_transform": True}
    start = through_a_file(gpupca.IncrementalPCA(2).partial_fit(X[:4]))
    models = {
        "pca": gpupca.PCA(2, whiten=True, standardize=True).fit(X),
        "subclass": tagged,
        "stream": gpupca.IncrementalPCA(2).fit(X[:8]),
        "stream copy": copy.deepcopy(start).partial_fit(X[4:8]),
        "other stream copy": start.partial_fit(X[8:]),
        "wide stream": gpupca.IncrementalPCA(2).partial_fit(WIDE, sample_weight=WEIGHTS),
        "whitening": gpupca.Whitening(shrinkage=0.1).fit(X),
        "mds": gpupca.ClassicalMDS(metric=chebyshev, metric_params={"scale": 2}).fit(X),
        "kernel": gpupca.KernelPCA(2, **kernel).fit(X),
        "sparse kernel": gpupca.KernelPCA(2, kernel="cosine").fit(scipy.sparse.csr_array(X)),
        "autoencoder": gpupca.LinearAutoencoder(2).partial_fit(X[:4]).partial_fit(X[4:8]),
        "unfitted": gpupca.KernelPCA(3, kernel="rbf"),
        "empty stream": gpupca.IncrementalPCA(2).partial_fit(X[:0]),
    }
    if "Compressor" in gpupca.__all__:
        models["compressor"] = gpupca.Compressor(3, dtype="int8").fit(X)
        models["rotated"] = gpupca.PCA(2).fit(X).rotate("varimax")
    return models


def results(models):
    """Return what the models compute. The autoencoder's next step needs its training state."""
    fitted = {name: model for name, model in models.items() if hasattr(model, "n_features_in_")}
    found = {name: m.transform(WIDE if name == "wide stream" else X) for name, m in fitted.items()}
    found["pre-images"] = models["kernel"].inverse_transform(found["kernel"])
    trained = copy.deepcopy(models["autoencoder"]).partial_fit(X[8:])
    return found | {"next step": trained.encoder_, "losses": np.array(trained.loss_curve_)}


def layers(**pca_options):
    return {
        "pca": gpupca.nn.PCA(4, 2, whiten=True, **pca_options),
        "whitening": gpupca.nn.Whitening(4, group_size=2),
    }


def write_layers(path):
    import torch

    rows, trained = torch.from_numpy(X).float(), layers()
    for layer in trained.values():
        layer(rows[:8])
        layer(rows[4:])
    states = {name: layer.eval().state_dict() for name, layer in trained.items()}
    trained["export"] = gpupca.export.to_torch(gpupca.PCA(2, normalize=True).fit(rows))
    outputs = {name: layer(rows).detach() for name, layer in trained.items()}
    torch.save({"layers": trained, "states": states, "outputs": outputs}, path)


def write(folder):
    models = estimators()
    content = {"models": models, "results": results(copy.deepcopy(models))}
    (folder / "plain.pickle").write_bytes(pickle.dumps(content))
    content["pipeline"] = make_pipeline(gpupca.PCA(4), LinearRegression()).fit(X, X[:, 0])
    if find_spec("torch"):
        import torch

        content["torch"] = gpupca.PCA(2).fit(torch.from_numpy(X))
        write_layers(folder / "layers.pt")
    (folder / "two.pickle").write_bytes(pickle.dumps(content) + pickle.dumps(models["pca"]))
    joblib.dump(content, folder / "raw.joblib")
    joblib.dump(content, folder / "compressed.joblib", compress=3)
