"""Where PCA stops: its first two axes overlap the digits. Draws clusters.png. Needs umap-learn.

t-SNE and UMAP keep neighbours together. PCA goes first, to give them fewer and cleaner columns.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from umap import UMAP

import gpupca

X, digit = (array[:600] for array in load_digits(return_X_y=True))
reduced = gpupca.PCA(30).fit_transform(X)
maps = {
    "PCA": reduced[:, :2],
    "PCA, then t-SNE": TSNE(max_iter=400, random_state=0).fit_transform(reduced),
    "PCA, then UMAP": UMAP(random_state=0, n_jobs=1).fit_transform(reduced),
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
