"""Where PCA stops: its first two axes overlap the digits. Draws clusters.png.

t-SNE and UMAP keep neighbours together. PCA goes first, to give them fewer and cleaner columns.
Needs umap-learn 0.6 or later.
"""

import os

# UMAP takes far longer to compile than to run uncompiled on so few rows. Remove this for more.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from umap import UMAP

import gpupca

X, digit = (array[:400] for array in load_digits(return_X_y=True))
reduced = gpupca.PCA(30).fit_transform(X)
umap = UMAP(n_neighbors=10, n_epochs=60, compatibility_layout=True, random_state=0, n_jobs=1)
maps = {
    "PCA": reduced[:, :2],
    "PCA, then t-SNE": TSNE(max_iter=400, random_state=0).fit_transform(reduced),
    "PCA, then UMAP": umap.fit_transform(reduced),
}

figure, axes = plt.subplots(1, 3, figsize=(15, 4.5), layout="constrained")
accuracy = {}
print("Digits that their neighbours on the map name rightly")
for ax, (name, points) in zip(axes, maps.items(), strict=True):
    accuracy[name] = cross_val_score(KNeighborsClassifier(), points, digit).mean()
    print(f"{name:>16} {accuracy[name]:.0%}")
    gpupca.plot.scores(points, labels=digit, ax=ax).set(title=name, xlabel="", ylabel="")
figure.savefig("clusters.png")
assert accuracy.pop("PCA") < 0.75
assert min(accuracy.values()) > 0.9
