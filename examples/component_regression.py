"""Principal component regression in a Pipeline, with k chosen by grid search."""

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpupca

# Spectra of mixtures: 60 noisy wavelengths that are all driven by the amounts of four compounds.
rng = np.random.default_rng(0)
wavelengths = np.linspace(0, 1, 60)
compounds = np.exp(-(((wavelengths - np.array([[0.2], [0.4], [0.6], [0.8]])) / 0.15) ** 2))
amounts = rng.random((580, 4))
spectra = amounts @ compounds + rng.normal(scale=0.1, size=(580, 60))
y = amounts @ [1, -2, 1, 0.5] + rng.normal(scale=0.2, size=580)
train, test = slice(0, 80), slice(80, None)

# Inside the Pipeline, each fold fits its own PCA, so no held-out row leaks into the components.
pipeline = make_pipeline(gpupca.PCA(), LinearRegression())
search = GridSearchCV(pipeline, {"pca__n_components": [1, 2, 3, 4, 6, 10, 20, 40]})
search.fit(spectra[train], y[train])

on_components = search.score(spectra[test], y[test])
on_columns = LinearRegression().fit(spectra[train], y[train]).score(spectra[test], y[test])
print(f"Held-out R² on all 60 columns: {on_columns:.2f}")
print(f"Held-out R² on {search.best_params_['pca__n_components']} components: {on_components:.2f}")
assert on_components > on_columns + 0.1
