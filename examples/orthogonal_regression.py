"""Fit a line by orthogonal and by vertical distance, and draw both in orthogonal_regression.png."""

import matplotlib.pyplot as plt
import numpy as np

import gpupca

# Both coordinates are measured with the same noise, about a line of slope 2.
rng = np.random.default_rng(0)
true_x = rng.normal(size=2000)
points = np.column_stack([true_x, 2 * true_x + 1]) + rng.normal(scale=0.7, size=(2000, 2))
x, y = points.T

pca = gpupca.PCA(1).fit(points)
run, rise = pca.components_[0]
slope, intercept = np.polyfit(x, y, 1)
print(f"True slope 2; orthogonal {rise / run:.2f}; least squares {slope:.2f}")
# Noise in x flattens the least-squares line, however many points there are.
assert abs(rise / run - 2) < 0.1
assert slope < 1.5

shown = points[:40]
nearest = pca.inverse_transform(pca.transform(shown))
above = np.column_stack([shown[:, 0], slope * shown[:, 0] + intercept])
fits = {"Orthogonal (PCA)": (rise / run, nearest), "Least squares": (slope, above)}
figure, axes = plt.subplots(1, 2, figsize=(8, 6), sharex=True, sharey=True, layout="constrained")
for ax, (name, (steepness, feet)) in zip(axes, fits.items(), strict=True):
    ax.plot(*np.stack([shown, feet]).transpose(2, 0, 1), color="grey", linewidth=0.7)
    ax.scatter(*shown.T, s=12, zorder=2)
    ax.axline(pca.mean_, slope=steepness, color="C1", label=f"fit, slope {steepness:.2f}")
    ax.axline((0, 1), slope=2, color="black", linestyle=":", label="truth, slope 2")
    ax.set(title=name, aspect="equal", xlabel="x", ylabel="y")
    ax.legend(loc="lower right")
figure.savefig("orthogonal_regression.png")
