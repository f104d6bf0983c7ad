"""Compress and denoise handwritten digits, and draw their eigenimages in digits.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import gpupca

X = load_digits().data
train, test = X[:1500], X[1500:]
pca = gpupca.PCA(40).fit(train)


def rebuilt(model, rows):
    return model.inverse_transform(model.transform(rows))


def error(rows):
    return np.sqrt(np.mean((rows - test) ** 2))


print("Numbers kept of 64, variance kept, and the held-out error in grey levels of 16")
for k in (5, 10, 20, 40):
    smaller = pca.truncate(k)
    share = smaller.explained_variance_ratio_.sum()
    print(f"{k:2} {share:6.1%} {error(rebuilt(smaller, test)):5.2f}")

# Noise spreads over all 64 directions and the digits over few, so dropping the rest cleans them.
# The model never sees a clean image, and cross-validation finds where the noise takes over.
noisy = X + np.random.default_rng(0).normal(scale=4, size=X.shape)
noisy_train, noisy_test = noisy[:1500], noisy[1500:]
k = gpupca.select.by_cross_validation(noisy_train)
denoised = rebuilt(gpupca.PCA(k).fit(noisy_train), noisy_test)
print(f"Denoising at k = {k} takes the error from {error(noisy_test):.2f} to {error(denoised):.2f}")
assert error(denoised) < 0.8 * error(noisy_test)

figure, axes = plt.subplots(2, 2, figsize=(14, 8), layout="constrained")
gpupca.plot.scree(pca, k=20, ax=axes[0, 0]).set_title("Variance")
gpupca.plot.eigenimages(pca, count=18, ax=axes[0, 1]).set_title("Eigenimages")
gpupca.plot.reconstructions(pca, test, ks=[2, 5, 10, 20, 40], count=4, ax=axes[1, 0])
axes[1, 0].set_title("Compression")
images = np.stack([test, noisy_test, denoised])[:, :6].reshape(3, 6, 8, 8)
framed = np.pad(images, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
axes[1, 1].imshow(np.vstack([np.hstack(row) for row in framed]), cmap="gray", vmin=0, vmax=16)
axes[1, 1].set_yticks([3.5, 12.5, 21.5], ["clean", "noisy", f"k = {k}"])
axes[1, 1].set(title="Denoising", xticks=[], frame_on=False)
figure.savefig("digits.png")
