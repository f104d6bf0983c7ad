"""Where PCA stops: no straight axis parts two circles, but a kernel does. Draws circles.png."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_circles
from sklearn.linear_model import LogisticRegression

import gpupca

X, ring = make_circles(400, factor=0.3, noise=0.05, random_state=0)
methods = {"PCA": gpupca.PCA(2), "Kernel PCA": gpupca.KernelPCA(2, kernel="rbf", gamma=2)}

figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
accuracy = {}
for ax, (name, method) in zip(axes, methods.items(), strict=True):
    scores = method.fit_transform(X)
    accuracy[name] = LogisticRegression().fit(scores, ring).score(scores, ring)
    print(f"{name}: a straight line through its scores gets {accuracy[name]:.0%} of the rings")
    gpupca.plot.scores(scores, labels=ring, legend_title="ring", ax=ax).set_title(name)
figure.savefig("circles.png")
assert accuracy["PCA"] < 0.7
assert accuracy["Kernel PCA"] == 1
