"""Find two kinds of outlier: far from the subspace, and far along it. Draws outliers.png."""

import matplotlib.pyplot as plt
import numpy as np

import gpupca

# Thirty sensors that follow three hidden causes.
rng = np.random.default_rng(0)
response = rng.normal(size=(3, 30))


def readings(causes):
    return causes @ response + rng.normal(scale=0.1, size=(len(causes), 30))


history = readings(rng.normal(size=(5000, 3)))
cases = {
    "normal": readings(rng.normal(size=(500, 3))),
    "sensor drifts": readings(rng.normal(size=(20, 3))) + 1.5 * np.eye(30)[7],
    "extreme cause": readings(rng.normal(size=(20, 3)) + np.array([7, 0, 0])),
}

# Fit on rows known to be normal, or outliers pull the components toward themselves.
pca = gpupca.PCA(3).fit(history[:2500])
along_limit = np.quantile(pca.hotelling_t2(history[2500:]), 0.999)
across_limit = np.quantile(pca.reconstruction_error(history[2500:]), 0.999)

figure, ax = plt.subplots(layout="constrained")
flagged = {}
print(f"{'Flagged by':14} {'T²':>6} {'reconstruction error':>21}")
for name, rows in cases.items():
    along, across = pca.hotelling_t2(rows), pca.reconstruction_error(rows)
    flagged[name] = np.mean(along > along_limit), np.mean(across > across_limit)
    print(f"{name:14} {flagged[name][0]:6.1%} {flagged[name][1]:21.1%}")
    ax.scatter(along, across, s=14, label=name)
ax.axvline(along_limit, color="grey", linestyle="--")
ax.axhline(across_limit, color="grey", linestyle="--")
ax.set(xlabel="Hotelling's T², along the subspace", ylabel="Reconstruction error, across it")
ax.legend()
figure.savefig("outliers.png")

# Each measure sees one kind, and is blind to the other.
assert np.allclose(list(flagged.values()), [(0, 0), (0, 1), (1, 0)], atol=0.1)
