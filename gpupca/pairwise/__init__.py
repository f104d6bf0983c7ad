"""Kernel PCA and MDS, which decompose an n x n matrix of kernels or distances."""
