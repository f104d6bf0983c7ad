"""Where PCA stops: it flattens a Swiss roll, which Isomap and LLE unroll. Draws swiss_roll.png."""

import matplotlib.pyplot as plt
from scipy.sparse.csgraph import shortest_path
from scipy.stats import spearmanr
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.neighbors import kneighbors_graph

import gpupca

X, position = make_swiss_roll(1200, noise=0.05, random_state=0)

# Isomap is classical MDS of the distances along the surface, from neighbour to neighbour.
geodesics = shortest_path(kneighbors_graph(X, 10, mode="distance"), directed=False)
maps = {
    "PCA": gpupca.PCA(2).fit_transform(X),
    "Isomap": gpupca.ClassicalMDS(2, metric="precomputed").fit_transform(geodesics),
    "LLE": LocallyLinearEmbedding(n_neighbors=12, random_state=0).fit_transform(X),
}

figure = plt.figure(figsize=(15, 4), layout="constrained")
roll = figure.add_subplot(1, 4, 1, projection="3d", title="Swiss roll", elev=10, azim=-75)
roll.scatter(*X.T, c=position, s=6)
roll.set(xticks=[], yticks=[], zticks=[])
order = {}
print("Rank correlation of the best axis with the position along the roll")
for place, (name, points) in enumerate(maps.items(), start=2):
    order[name] = max(abs(spearmanr(axis, position).statistic) for axis in points.T)
    print(f"{name:>7} {order[name]:.3f}")
    figure.add_subplot(1, 4, place, title=name).scatter(*points.T, c=position, s=6)
figure.savefig("swiss_roll.png")
assert order["PCA"] < 0.5
assert min(order["Isomap"], order["LLE"]) > 0.99
