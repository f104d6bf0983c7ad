"""The fitted PCA, which never changes, and what it computes from rows."""
