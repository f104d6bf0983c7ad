"""Embeddings as short codes: a PCA, a rotation and a rounding, chosen by their recall."""
