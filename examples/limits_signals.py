"""Where PCA stops: uncorrelated signals are still mixed, and ICA parts them. Draws signals.png."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import sawtooth, square
from sklearn.decomposition import FastICA
from sklearn.pipeline import make_pipeline

import gpupca

time = np.linspace(0, 40, 4000)
sources = np.column_stack([np.sin(2 * time), square(3.1 * time), sawtooth(5.3 * time)])
sources /= sources.std(axis=0)
microphones = sources @ np.array([[1, 0.5, 1.5], [1, 2, 1], [1, 1, 2]])

# Any rotation of white signals is white too. ICA picks the one that is least Gaussian.
ica = make_pipeline(gpupca.Whitening("pca"), FastICA(whiten=False, random_state=0))
signals = {
    "Sources": sources,
    "Mixtures": microphones,
    "PCA": gpupca.PCA(3, whiten=True).fit_transform(microphones),
    "Whitening, then ICA": ica.fit_transform(microphones),
}

figure, axes = plt.subplots(1, 4, figsize=(14, 4), layout="constrained")
match = {}
print("Correlation of the worst recovered source with its best match")
for ax, (name, found) in zip(axes, signals.items(), strict=True):
    match[name] = np.abs(np.corrcoef(sources.T, found.T)[:3, 3:]).max(axis=1).min()
    print(f"{name:>20} {match[name]:.3f}")
    ax.plot(time[:700], found[:700] / found.std(axis=0) + [10, 5, 0])
    ax.set(title=name, xlabel="time", yticks=[])
figure.savefig("signals.png")
assert match["PCA"] < 0.9
assert match["Whitening, then ICA"] > 0.99
