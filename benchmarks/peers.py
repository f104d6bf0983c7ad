"""Each library's PCA with its default settings: (X, k) to variances, or to components."""

import numpy as np
import torch


def scikit_learn(X, k):
    from sklearn.decomposition import PCA

    return PCA(k).fit(np.asarray(X)).explained_variance_


def torch_pca(X, k):
    from torch_pca import PCA

    model = PCA(k)
    model.fit(torch.as_tensor(X))
    return model.explained_variance_


def pca_lowrank(X, k):
    return torch.pca_lowrank(torch.as_tensor(X), q=k)[1] ** 2 / (len(X) - 1)


def faiss_pca(X, k):
    import faiss

    model = faiss.PCAMatrix(X.shape[1], k)
    model.train(np.asarray(X))
    return faiss.vector_to_array(model.A).reshape(k, -1)


def torchdr_pca(X, k):
    from torchdr import PCA

    return PCA(n_components=k).fit(torch.as_tensor(X)).components_


def scikit_learn_incremental(batches, k):
    from sklearn.decomposition import IncrementalPCA

    model = IncrementalPCA(k)
    for batch in batches:
        model.partial_fit(batch)
    return model.explained_variance_


def torchdr_exact_incremental(batches, k):
    from torchdr import ExactIncrementalPCA

    tensors = [torch.from_numpy(batch) for batch in batches]
    return ExactIncrementalPCA(n_components=k).fit(tensors).components_


PEERS = {
    "scikit-learn": scikit_learn,
    "torch_pca": torch_pca,
    "torch.pca_lowrank": pca_lowrank,
    "faiss": faiss_pca,
    "TorchDR": torchdr_pca,
}
