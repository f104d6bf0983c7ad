"""Embeddings as short codes: a PCA, a rotation and a quantizer, chosen by their recall."""
