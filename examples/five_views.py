"""Five ways to one subspace: variance, SVD, distances, affine fit and an autoencoder."""

import numpy as np
from scipy.linalg import subspace_angles
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

import gpupca

X, k = load_iris().data, 2
centred = X - X.mean(axis=0)
pca = gpupca.PCA(k).fit(X)
scores = pca.transform(X)
bases = {}

# 1. The directions of most variance are the covariance's top eigenvectors.
bases["variance"] = np.linalg.eigh(np.cov(X.T)).eigenvectors[:, -k:]
assert np.allclose(np.cov(scores.T), np.diag(pca.explained_variance_))

# 2. The best approximation of rank k is the truncated SVD. Its error is the dropped variance.
bases["SVD"] = np.linalg.svd(centred, full_matrices=False).Vh[:k].T
dropped = X.var(axis=0, ddof=1).sum() - pca.explained_variance_.sum()
assert np.isclose(pca.reconstruction_error(X).sum(), (len(X) - 1) * dropped)

# 3. The distances between the rows are enough to give the scores, up to sign.
coordinates = gpupca.ClassicalMDS(k, metric="precomputed").fit_transform(cdist(X, X))
bases["distances"] = np.linalg.lstsq(centred, coordinates)[0]
assert np.allclose(np.abs(coordinates), np.abs(scores))


# 4. A search among all planes for the nearest one finds this one, through the mean.
def squared_distance(plane):
    point, directions = plane[:4], plane[4:].reshape(4, k)
    return np.linalg.lstsq(directions, (X - point).T)[1].sum()


nearest = minimize(squared_distance, np.random.default_rng(0).normal(size=12)).x
bases["affine fit"] = nearest[4:].reshape(4, k)
assert pca.reconstruction_error([nearest[:4]])[0] < 1e-8

# 5. Gradient descent learns a mixing of the components, which to_pca() undoes.
autoencoder = gpupca.LinearAutoencoder(k, ordered=False).fit(X)
bases["autoencoder"] = autoencoder.decoder_
assert np.allclose(autoencoder.to_pca().components_, pca.components_, atol=1e-5)

print("Largest angle to the plane of gpupca.PCA, in radians")
for view, basis in bases.items():
    angle = subspace_angles(basis, pca.components_.T).max()
    print(f"{view:>12} {angle:.0e}")
    assert angle < 1e-4
